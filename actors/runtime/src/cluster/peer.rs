//! Requests to one other node, and the wait for their responses.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, oneshot},
    time::{sleep, timeout},
};

use super::{
    Request, Response, directory,
    inbox::Inbound,
    wire::{Call, Draft},
};
use crate::{
    Error, Fault,
    activation::Slot,
    call::{Body, Job, ReplyTo},
    node::Node,
    time::Uptime,
    transport::{NodeId, Refusal},
};

/// How many requests to one node may await a response.
const MAX_PENDING: usize = 65_536;

/// How long responses may still come from a node that has gone, as its last ones are in flight.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A client that stays silent this long is forgotten.
const CLIENT_MEMORY: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(crate) struct Peers(RwLock<BTreeMap<NodeId, Arc<Peer>>>);

impl Peers {
    pub fn get(&self, node: &Arc<Node>, id: &NodeId) -> Arc<Peer> {
        if let Some(peer) = self.0.read().get(id) {
            return peer.clone();
        }
        let peer = || Arc::new(Peer::new(node, id));
        let mut peers = self.0.write();
        if node.has_ended() { peer() } else { peers.entry(id.clone()).or_insert_with(peer).clone() }
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.0.read().values().cloned().collect()
    }

    /// Forgets calls that nobody waits for any more, and nodes that are long gone.
    pub fn sweep(&self, node: &Node) {
        let (now, directory) = (node.uptime(), node.directory());
        for peer in self.all() {
            peer.fail_pending(Fault::Timeout, |_, pending| pending.deadline() <= now);
            let silent = peer.inbound.lock().count_sweep();
            let is_forgotten = node.options.sweep_interval.saturating_mul(silent) > CLIENT_MEMORY;
            if is_forgotten && directory.view.member(&peer.id).is_none() && peer.is_idle() {
                self.0.write().remove(&peer.id);
            }
        }
    }

    pub fn abandon(&self) {
        let peers = mem::take(&mut *self.0.write());
        peers.values().for_each(|peer| peer.fail_pending(Fault::Stopped, |_, _| true));
    }
}

pub(crate) struct Peer {
    pub id: NodeId,
    pub(super) node: Arc<Node>,
    pub(super) activations: AtomicUsize,
    /// Wakes the failure detector.
    pub(super) suspicion: Notify,
    pub(super) inbound: Mutex<Inbound>,
    outbound: Mutex<Outbound>,
}

#[derive(Default)]
struct Outbound {
    next_id: u64,
    next_order: u64,
    pending: HashMap<u64, Pending, FixedState>,
}

enum Pending {
    Call(Arc<Slot>, Job),
    Question(oneshot::Sender<Result<Response, Silence>>, Uptime),
}

/// Why a question got no response.
pub(crate) enum Silence {
    Refused(Refusal),
    Failed(Fault),
}

impl Pending {
    fn deadline(&self) -> Uptime {
        match self {
            Self::Call(_, job) => job.deadline,
            Self::Question(_, deadline) => *deadline,
        }
    }

    fn fail(self, error: Error) {
        match self {
            Self::Call(_, job) => job.fail(error),
            Self::Question(asker, _) => drop(asker.send(Err(Silence::Failed(error.into_fault())))),
        }
    }
}

impl Peer {
    fn new(node: &Arc<Node>, id: &NodeId) -> Self {
        // Ids differ between two records of one node, so that a late response matches nothing.
        let outbound = Outbound { next_id: node.next_id() << 32, ..Outbound::default() };
        Self {
            id: id.clone(),
            node: node.clone(),
            activations: AtomicUsize::new(0),
            suspicion: Notify::new(),
            inbound: Mutex::new(Inbound::new()),
            outbound: Mutex::new(outbound),
        }
    }

    /// Passes a call on to this peer, which hosts its grain. A call that came from a third node
    /// goes back there instead, so that its next one comes the direct way.
    pub fn forward(&self, slot: &Arc<Slot>, job: Job) {
        let Some(mut job) = job.encoded(slot) else { return };
        let Body::Encoded(call) = &job.body else { return };
        if let ReplyTo::Remote { peer, request } = &call.reply_to {
            return peer.respond(*request, Response::Elsewhere(Some(self.id.clone())));
        }
        if !job.span.is_disabled() {
            let fresh = || self.node.id.generation.wrapping_add(self.node.next_id());
            let trace = *job.lineage.trace.get_or_insert_with(fresh);
            let trace_id = format_args!("{trace:016x}");
            tracing::debug!(parent: &job.span, %trace_id, grain = %slot.id(), silo = %self.id, "calling");
        }
        let call = Call {
            time_left: job.deadline.since(self.node.uptime()),
            kind: &slot.kind.name,
            key: &slot.key,
            method: &call.method,
            args: &call.args,
            lineage: job.lineage.to_wire(),
        };
        self.request(call.draft(), true, Some(Pending::Call(slot.clone(), job)));
    }

    pub async fn ask(&self, request: Request, patience: Duration) -> Result<Response, Silence> {
        let (sender, response) = oneshot::channel();
        let pending = Pending::Question(sender, self.node.uptime().after(patience));
        self.request(request.draft(), request.is_ordered(), Some(pending));
        let response = timeout(patience, response).await.ok().and_then(Result::ok);
        response.unwrap_or(Err(Silence::Failed(Fault::Timeout)))
    }

    /// Sends a request whose response does not matter.
    pub fn notify(&self, request: Request) {
        self.request(request.draft(), request.is_ordered(), None);
    }

    fn request(&self, draft: Result<Draft, Fault>, is_ordered: bool, pending: Option<Pending>) {
        // The lock is held until the frame is queued, so that frames leave in their order.
        let mut outbound = self.outbound.lock();
        let (id, order) = (outbound.next_id, is_ordered.then_some(outbound.next_order));
        let sent = if is_ordered && outbound.pending.len() >= MAX_PENDING {
            Err(Fault::Overloaded)
        } else {
            draft.and_then(|draft| self.send(draft, id, order))
        };
        if let Err(fault) = sent {
            drop(outbound);
            return pending.map_or((), |pending| pending.fail(Error::NotRun(fault)));
        }
        outbound.next_id = id.wrapping_add(1);
        outbound.next_order += u64::from(is_ordered);
        if let Some(pending) = pending {
            outbound.pending.insert(id, pending);
        }
    }

    pub fn respond(&self, id: u64, response: Response) {
        let send = |response: Response| self.send(response.draft()?, id, None);
        if let Err(fault @ Fault::Codec(_)) = send(response) {
            // If this is lost too, the caller times out.
            let _ = send(Response::Reply(Err(Error::MaybeRan(fault))));
        }
    }

    fn send(&self, draft: Draft, id: u64, order: Option<u64>) -> Result<(), Fault> {
        if self.node.has_ended() {
            return Err(Fault::Stopped);
        }
        let frame = draft.seal(self.node.view_version(), id, order)?;
        self.node.endpoint.send(&self.id, frame).map_err(|_| Fault::Overloaded)
    }

    pub(super) fn responded(&self, id: u64, response: Response) {
        let pending = self.outbound.lock().pending.remove(&id);
        match (pending, response) {
            (
                Some(Pending::Call(_, Job { body: Body::Encoded(call), .. })),
                Response::Reply(result),
            ) => {
                call.reply_to.send(result);
            }
            (Some(Pending::Call(slot, job)), Response::Elsewhere(hint)) => {
                directory::reroute(slot, job, hint);
            }
            (Some(Pending::Question(asker, _)), response) => drop(asker.send(Ok(response))),
            (Some(call), _) => {
                call.fail(Error::MaybeRan(Fault::codec("a response of the wrong kind")))
            }
            (None, _) => {}
        }
    }

    pub(super) fn bounced(&self, id: u64, refusal: Refusal) {
        let pending = self.outbound.lock().pending.remove(&id);
        match pending {
            Some(Pending::Call(slot, job)) => directory::reroute(slot, job, None),
            Some(Pending::Question(asker, _)) => drop(asker.send(Err(Silence::Refused(refusal)))),
            None => {}
        }
    }

    /// Fails the requests sent so far, soon, because their responses are unlikely to come.
    pub(super) fn abandon_requests(self: &Arc<Self>) {
        let (peer, until) = (self.clone(), self.outbound.lock().next_id);
        self.node.tasks.spawn(async move {
            sleep(LAST_WORDS).await;
            // One that raced with the news of a death is just as lost.
            let is_dead = !peer.node.directory().view.is_alive(&peer.id);
            peer.fail_pending(Fault::Unreachable, |id, _| is_dead || id < until);
        });
    }

    fn fail_pending(&self, fault: Fault, mut is_lost: impl FnMut(u64, &Pending) -> bool) {
        let mut outbound = self.outbound.lock();
        let mut lost: Vec<_> =
            outbound.pending.extract_if(|id, pending| is_lost(*id, pending)).collect();
        outbound.pending.shrink_to_fit();
        drop(outbound);
        // The table's order differs between processors, and a run must replay on any.
        lost.sort_by_key(|(id, _)| *id);
        lost.into_iter().for_each(|(_, pending)| pending.fail(Error::MaybeRan(fault.clone())));
    }

    /// Whether no call still waits for this peer.
    pub fn is_idle(&self) -> bool {
        let now = self.node.uptime();
        let is_waiting =
            |pending: &Pending| matches!(pending, Pending::Call(_, job) if job.deadline > now);
        !self.outbound.lock().pending.values().any(is_waiting)
    }
}
