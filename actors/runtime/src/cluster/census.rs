//! Rebuilds a silo's share of the directory after the view changes.

use std::sync::Arc;

use futures::future::join_all;

use super::{Directory, Peer, Request, Response, Route, Status};
use crate::{GrainId, activation::SHARDS, node::Node, transport::NodeId};

/// A page ends with the shard in which it reaches this many grains.
const PAGE_GRAINS: usize = 10_000;

pub(super) async fn settle(node: Arc<Node>, directory: Arc<Directory>) {
    // Nobody can say what a dead silo hosts. Its removal brings another view, and another census.
    if directory.view.members.iter().any(|member| member.status == Status::Dead) {
        return;
    }
    let others = directory.view.alive().filter(|id| **id != node.id);
    let counts = others.map(|id| count(&node, &directory, node.peers.get(&node, id)));
    if join_all(counts).await.into_iter().all(|complete| complete) {
        directory.settle();
        node.membership.changed.notify_waiters();
    }
}

/// Records what one silo hosts. Returns false if the view changed first.
async fn count(node: &Arc<Node>, directory: &Directory, peer: Arc<Peer>) -> bool {
    let (view, mut cursor, mut attempt) = (directory.view.version, 0, 0);
    while node.view_version() == view {
        match peer.ask(Request::Census { view, cursor }, node.options.probe_timeout).await {
            Ok(Response::Hosted { grains, next }) => {
                grains.iter().for_each(|grain| record(node, directory, grain, &peer));
                let Some(next) = next else { return node.view_version() == view };
                cursor = next;
            }
            _ => {
                node.membership.pause(attempt).await;
                attempt += 1;
            }
        }
    }
    false
}

fn record(node: &Node, directory: &Directory, grain: &GrainId, host: &Arc<Peer>) {
    // The entry for a grain that was always at home here may be newer than the census.
    if !directory.was_always_home(&node.id, &grain.kind, &grain.key)
        && let Some(slot) = node.hosted_slot(grain)
    {
        let mut state = slot.state.lock();
        if node.view_version() == directory.view.version {
            state.route = Some(Route { peer: host.clone(), version: directory.view.version });
        }
    }
}

/// Lists the grains here whose home is `home`. This silo has adopted the view before it looks, so
/// it activates nothing more on an older view's grant.
pub(super) fn page(node: &Node, directory: &Directory, home: &NodeId, cursor: usize) -> Response {
    let mut kinds = node.kinds();
    kinds.retain(|kind| kind.code.is_some() && kind.options.placement.is_registered());
    let mut grains = Vec::new();
    for index in cursor..kinds.len() * SHARDS {
        if grains.len() >= PAGE_GRAINS {
            return Response::Hosted { grains, next: Some(index) };
        }
        for slot in kinds[index / SHARDS].shard(index % SHARDS) {
            if slot.state.lock().here
                && directory.view.home(&slot.kind.name, &slot.key) == Some(home)
            {
                grains.push(slot.id());
            }
        }
    }
    Response::Hosted { grains, next: None }
}
