//! Decides which silo may activate a grain.
//!
//! Each grain has a home silo, found by hashing over the current view. The home's slot for the
//! grain is the directory entry, so a grain that lives at home costs nothing more. A grant holds
//! only in the view in which it was made: after a change, each home takes a census of what the
//! others host before it grants anything that it has not been home to all along.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::{
    Peer, Request, Response,
    view::{Status, View},
};
use crate::{
    Fault, Placement,
    activation::{Launch, Slot, State},
    call::Job,
    node::Node,
    time::retry_delay,
    transport::NodeId,
};

/// How many unsettled views are remembered. Past that, every grant waits for the census.
const MAX_HISTORY: usize = 16;

#[derive(Default)]
pub(crate) struct Directory {
    pub view: Arc<View>,
    /// Every view from the last settled one up to this, or nothing if one was missed.
    history: Vec<Arc<View>>,
    settled: AtomicBool,
}

impl Directory {
    pub(super) fn succeeded_by(&self, view: View) -> Self {
        let mut history = match self.settled.load(Ordering::Acquire) {
            true => vec![self.view.clone()],
            false => self.history.clone(),
        };
        if view.version != self.view.version + 1 || history.len() >= MAX_HISTORY {
            history.clear();
        }
        // A silo that is alone has nobody to ask.
        let settled = AtomicBool::new(view.members.len() == 1 && view.active().count() == 1);
        let view = Arc::new(view);
        if !history.is_empty() {
            history.push(view.clone());
        }
        Self { view, history, settled }
    }

    pub(super) fn settle(&self) {
        self.settled.store(true, Ordering::Release);
    }

    pub(super) fn was_always_home(&self, me: &NodeId, kind: &str, key: &str) -> bool {
        !self.history.is_empty() && self.history.iter().all(|view| view.home(kind, key) == Some(me))
    }

    fn is_home(&self, slot: &Slot) -> bool {
        self.view.home(&slot.kind.name, &slot.key) == Some(&slot.node().id)
    }

    /// On the grain's home: names its host, choosing `suggestion` if it has none. `None` means
    /// that this cannot be known yet. An `asker` that holds the grant gives it up unless it `keeps`.
    pub(super) fn grant(
        &self,
        slot: &Slot,
        asker: &NodeId,
        suggestion: &NodeId,
        keeps: bool,
    ) -> Option<NodeId> {
        let (node, version) = (slot.node(), self.view.version);
        let mut state = slot.state.lock();
        let is_known = self.settled.load(Ordering::Acquire)
            || self.was_always_home(&node.id, &slot.kind.name, &slot.key);
        if state.here {
            return Some(node.id.clone());
        } else if !is_known || node.view_version() != version {
            return None;
        }
        let holder = state.route.as_ref().map(|route| &route.peer.id);
        let host =
            match holder.filter(|id| keeps || *id != asker).and_then(|id| self.view.member(id)) {
                Some(member) if member.status == Status::Dead => return None,
                Some(member) => &member.id,
                None => suggestion,
            };
        state.here = *host == node.id && *asker == node.id;
        state.route =
            (*host != node.id).then(|| Route { peer: node.peers.get(node, host), version });
        Some(host.clone())
    }
}

/// The way to a grain on another silo, as known in one view.
pub(crate) struct Route {
    pub(super) peer: Arc<Peer>,
    pub(super) version: u64,
}

impl State {
    /// Where a call can be sent without asking, and without overtaking another.
    pub fn cached_host(&self, node: &Node) -> Option<Arc<Peer>> {
        let route = self.route.as_ref().filter(|route| route.version == node.view_version())?;
        (self.turns.is_cold() && !self.here).then(|| route.peer.clone())
    }

    /// Hosts the grain without a grant. Returns whether it is now here.
    pub fn claim_if_cold(&mut self) -> bool {
        self.here |= self.turns.is_cold();
        self.here
    }

    pub fn is_directory_entry(&self, slot: &Slot) -> bool {
        self.route.as_ref().is_some_and(|route| {
            let directory = slot.node().directory();
            directory.is_home(slot) && directory.view.member(&route.peer.id).is_some()
        })
    }
}

pub(crate) enum Place {
    Here,
    At(Arc<Peer>),
    /// Every caller has given up.
    Unwanted,
}

/// Finds a cold grain's place, trying for as long as a call waits for it.
pub(crate) async fn locate(slot: &Arc<Slot>) -> Result<Place, Fault> {
    let node = slot.node();
    // Taken, so that a move does not also steer the grain's later activations.
    let moving_to = slot.state.lock().extras.as_mut().and_then(|extras| extras.moving_to.take());
    let mut attempt = 0;
    loop {
        let now = node.serving().await;
        let (expired, wish) = {
            let mut state = slot.state.lock();
            if state.here {
                return Ok(Place::Here);
            }
            let expired = state.take_expired(now);
            let queue = &state.turns.queue;
            let wish = (!queue.is_empty()).then(|| Wish {
                directed_here: queue.iter().any(Job::was_directed_here),
                moving_to: moving_to.clone(),
            });
            (expired, wish)
        };
        expired.into_iter().for_each(|job| job.refuse(Fault::Timeout));
        let Some(wish) = wish else { return Ok(Place::Unwanted) };
        let directory = node.directory();
        if let Some(home) = directory.view.home(&slot.kind.name, &slot.key) {
            if let Some(place) = ask(slot, &directory, home, wish).await {
                return Ok(place);
            }
        } else if Box::pin(no_host_is_coming(slot)).await? {
            return Err(Fault::UnknownGrain(slot.kind.name.to_string()));
        }
        Box::pin(node.membership.pause(attempt)).await;
        attempt += 1;
    }
}

/// A cluster with no silo at all is restarting, and calls wait for it.
async fn no_host_is_coming(slot: &Slot) -> Result<bool, Fault> {
    let node = slot.node();
    let is_fresh = node.refresh_view().await.is_ok();
    let view = &node.directory().view;
    if view.hosts(&slot.kind.name).next().is_some() {
        return Ok(false);
    } else if node.is_stopping() {
        return Err(Fault::Stopped);
    }
    Ok(is_fresh && view.active().next().is_some())
}

struct Wish {
    directed_here: bool,
    moving_to: Option<NodeId>,
}

async fn ask(slot: &Arc<Slot>, directory: &Directory, home: &NodeId, wish: Wish) -> Option<Place> {
    let (node, view, kind) = (slot.node(), &directory.view, &*slot.kind.name);
    let (me, placement) = (&node.id, &slot.kind.options.placement);
    let willing = home == me || view.can_host(me, kind);
    let moving_to = wish.moving_to.filter(|silo| view.can_host(silo, kind));
    let keeps = willing && moving_to.is_none();
    let suggestion = match (&moving_to, placement) {
        (_, Placement::StatelessWorker(_)) => {
            return accept(slot, view, if willing { me } else { home });
        }
        (Some(silo), _) => silo.clone(),
        // Most likely it lives at home. If not, the home says where, and no request was wasted.
        (None, Placement::Hash) if home != me && !wish.directed_here => {
            return accept(slot, view, home);
        }
        (None, Placement::Hash) => home.clone(),
        (None, _) if willing && wish.directed_here => me.clone(),
        (None, _) => placement.choose(slot, view, home),
    };
    if home == me {
        let host = directory.grant(slot, me, &suggestion, keeps)?;
        return Some(if host == *me {
            Place::Here
        } else {
            Place::At(node.peers.get(node, &host))
        });
    }
    let request = Request::Locate { grain: slot.id(), view: view.version, suggestion, keeps };
    let home = node.peers.get(node, home);
    match Box::pin(home.ask(request, node.options.probe_timeout)).await {
        Ok(Response::Located(host)) => accept(slot, view, &host),
        _ => None,
    }
}

/// Acts on an answer, unless the view has changed: a census might then have missed it.
fn accept(slot: &Slot, view: &View, host: &NodeId) -> Option<Place> {
    let node = slot.node();
    let mut state = slot.state.lock();
    if node.view_version() != view.version || node.has_ended() {
        return None;
    }
    if *host == node.id {
        (state.here, state.route) = (true, None);
        return Some(Place::Here);
    }
    let peer = node.peers.get(node, host);
    state.route = Some(Route { peer: peer.clone(), version: view.version });
    Some(Place::At(peer))
}

/// Tells the grain's home that this silo no longer hosts it. If the message is lost, the stale
/// entry only brings the next activation back here.
pub(crate) fn release(slot: &Slot) {
    let (node, directory) = (slot.node(), slot.node().directory());
    let home = directory.view.home(&slot.kind.name, &slot.key).filter(|home| **home != node.id);
    if let Some(home) = home.filter(|_| slot.kind.options.placement.is_registered()) {
        node.peers.get(node, home).notify(Request::Release { grain: slot.id() });
    }
}

pub(super) fn released(slot: &Slot, by: &NodeId) {
    slot.state.lock().route.take_if(|route| route.peer.id == *by);
}

/// Sends on a call that did not run where it was sent, to `hint` if that silo named another.
pub(super) fn reroute(slot: Arc<Slot>, mut job: Job, hint: Option<NodeId>) {
    let node = slot.node().clone();
    {
        let mut state = slot.state.lock();
        let directory = node.directory();
        if !directory.is_home(&slot) {
            let hint = hint.filter(|id| *id != node.id && directory.view.is_alive(id));
            let version = directory.view.version;
            state.route = hint.map(|id| Route { peer: node.peers.get(&node, &id), version });
        }
    }
    job.detours += 1;
    if job.deadline <= node.uptime() {
        return job.refuse(Fault::Unreachable);
    }
    // Following a grain takes up to two detours. Any more means that the cluster is changing.
    match job.detours.checked_sub(3) {
        None => slot.submit(job, Launch::OnActor),
        Some(attempt) => node.tasks.spawn(async move {
            let left = job.deadline.since(slot.node().uptime());
            if retry_delay(attempt) >= left {
                return job.refuse(Fault::Unreachable);
            }
            slot.node().membership.pause(attempt).await;
            slot.submit(job, Launch::Inline);
        }),
    }
}
