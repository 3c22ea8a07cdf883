//! Probes another silo, and votes it dead when it stops answering.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{Peer, Request, Response, peer::Silence, view::View};
use crate::{node::Node, transport::Refusal};

/// The pause between probes that are refused at once.
const REFUSED_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn watch(node: Arc<Node>, peer: Arc<Peer>) {
    let options = &node.options;
    let (mut misses, mut accused) = (0, false);
    loop {
        if misses == 0 {
            let _ = timeout(options.probe_interval, peer.suspicion.notified()).await;
        }
        let view = &node.directory().view;
        if !(view.is_alive(&peer.id) && view.is_alive(&node.id)) {
            return;
        }
        match peer.ask(Request::Probe, options.probe_timeout).await {
            Ok(response) => {
                if let Response::Alive { activations, .. } = response {
                    peer.activations.store(activations, Ordering::Relaxed);
                }
                misses = 0;
                if accused {
                    accused = node.edit_view(|view| withdraw(view, &node, &peer)).await.is_err();
                }
                continue;
            }
            // It cannot be serving, so there is no lease to wait for.
            Err(Silence::Refused(Refusal::Gone)) => {
                report(node.edit_view(|view| view.remove(&peer.id)).await);
            }
            Err(_) => {}
        }
        misses += 1;
        if misses >= options.probe_misses {
            // A lone vote must decide in the end, or the last silo of three could never go on.
            // It waits, so that a majority can first vote out a silo that is itself cut off.
            let decisive = misses >= 2 * options.probe_misses;
            accused = true;
            let accuse = |view: &mut View| view.accuse(&peer.id, &node.id, options.votes, decisive);
            report(node.edit_view(accuse).await);
        }
        sleep(REFUSED_PAUSE).await;
    }
}

fn withdraw(view: &mut View, node: &Node, peer: &Peer) {
    if let Some(member) = view.member_mut(&peer.id) {
        member.accusers.retain(|accuser| *accuser != node.id);
    }
}

/// The next missed probe tries again.
fn report(edit: Result<(), crate::storage::StorageError>) {
    if let Err(error) = edit {
        tracing::warn!(%error, "a vote against a silo could not be recorded");
    }
}
