//! The methods that every grain has, by which it is found, deactivated and moved.

use std::sync::Arc;

use super::{Launch, Slot};
use crate::{
    DeactivationReason, Deferred, Error, Method, Never, Result, Turn,
    call::{Body, Handler, Job, Lineage, Role, call_encoded, encode_result},
    reminder::Fire,
    transport::NodeId,
};

pub(super) fn handler(method: &str) -> Option<Handler> {
    match method {
        Wake::NAME => Some(Handler::of::<(), Wake>()),
        Deactivate::NAME => Some(Handler::of::<(), Deactivate>()),
        Move::NAME => Some(Handler::of::<(), Move>()),
        Fire::NAME => Some(Handler::of::<(), Fire>()),
        _ => None,
    }
}

pub(crate) struct Wake;

impl Method<()> for Wake {
    const NAME: &'static str = "$wake";
    type Args = ();
    type Ok = NodeId;
    type Err = Never;

    async fn run(turn: Turn<'_, ()>, (): ()) -> Deferred<NodeId> {
        Deferred::ready(Ok(turn.slot().node().id.clone()))
    }
}

pub(crate) struct Deactivate;

impl Method<()> for Deactivate {
    const NAME: &'static str = Role::DEACTIVATE;
    type Args = ();
    type Ok = ();
    type Err = Never;

    async fn run(turn: Turn<'_, ()>, (): ()) -> Deferred<()> {
        turn.slot().close_if(DeactivationReason::Requested, |_| true)
    }
}

/// Answers a [`Deactivate`] that found no activation.
pub(super) fn already_inactive(job: Job) {
    if let Body::Encoded(call) = job.body {
        call.reply_to.send(encode_result::<(), Never>(Ok(())));
    }
}

/// How often a move is tried, since another call may place the grain first.
const MOVE_ATTEMPTS: usize = 8;

pub(crate) async fn move_to(slot: &Arc<Slot>, silo: &NodeId) -> Result<()> {
    for _ in 0..MOVE_ATTEMPTS {
        if call_encoded::<Move>(slot, silo.clone()).await? == *silo {
            return Ok(());
        }
    }
    Err(Error::failed(format!("{} kept being activated elsewhere than {silo}", slot.id())))
}

struct Move;

impl Method<()> for Move {
    const NAME: &'static str = "$move";
    type Args = NodeId;
    type Ok = NodeId;
    type Err = Never;

    async fn run(turn: Turn<'_, ()>, silo: NodeId) -> Deferred<NodeId> {
        let (slot, node) = (turn.slot(), turn.slot().node());
        if silo == node.id {
            return Deferred::ready(Ok(silo));
        }
        if !node.directory().view.can_host(&silo, &slot.kind.name) {
            let cause = format!("{silo} is not a running silo that hosts `{}`", slot.kind.name);
            return Deferred::ready(Err(Error::failed(cause)));
        }
        {
            let mut state = slot.state.lock();
            state.extras().moving_to = Some(silo);
            state.turns.close(DeactivationReason::Moved);
        }
        // This call follows the grain, and answers from wherever it lands.
        let deadline = slot.deadline();
        let (wake, landed) = Job::call::<(), Wake>((), deadline, Lineage::detached());
        slot.submit(wake, Launch::OnActor);
        landed
    }
}
