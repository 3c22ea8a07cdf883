//! The receiving end of a push.

mod claims;

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::Client;
use grainery_tree::{
    Applied, LogQuery, Replica, Staged, Stop, TreeError,
    model::{SiteId, Vector},
};
use tokio::time::Instant;

pub(crate) use self::claims::Claims;
use crate::{
    Ack, DeadLetter, FlowContext, Push, Reason, Refusal, ReplicationError, ReplicationOptions,
    Result, bootstrap::Coordinator, flow::policy, hwm::HwmStore, ship::Shipper, site::Site,
};

/// Puts what peers send into the local tree. Wrap it with
/// [`decorate_applier`](crate::ReplicationBuilder::decorate_applier) to see or refuse everything
/// that arrives.
#[async_trait]
pub trait Applier: Send + Sync + 'static {
    /// Applies a push's records, as far as it can. It may be given the same records again.
    async fn apply(&self, node: &Client, push: &Push) -> Result<Applied>;

    /// Stages consecutive chunks of a snapshot.
    async fn stage(&self, node: &Client, tree: &str, chunks: Vec<Bytes>) -> Result<Staged>;
}

pub(crate) struct TreeApplier;

#[async_trait]
impl Applier for TreeApplier {
    async fn apply(&self, node: &Client, push: &Push) -> Result<Applied> {
        match Replica::open(node, &push.route.tree)?.apply(push.records.clone()).await {
            Err(TreeError::Busy) => {
                // A handoff holds pushes until it ends, so its coordinator must be running.
                node.grain::<Coordinator>(&push.route.tree).wake()?;
                Err(ReplicationError::Refused(Refusal::Bootstrapping))
            }
            applied => Ok(applied?),
        }
    }

    async fn stage(&self, node: &Client, tree: &str, chunks: Vec<Bytes>) -> Result<Staged> {
        Ok(Replica::open(node, tree)?.stage_all(chunks).await?)
    }
}

pub(crate) async fn receive(node: &Client, site: &Site, push: &Push) -> Result<Ack> {
    let (tree, from) = (push.route.tree.as_str(), push.route.from.as_str());
    let options = site.options(tree)?;
    site.require_peer(from)?;
    site.require_mode(tree, push.mode)?;
    let started = Instant::now();
    site.claims.lock().check(push, options, started)?;

    let receiver = Receiver { node, site, options, push, replica: Replica::open(node, tree)? };
    let (vector, refusal) = match push.is_heartbeat() {
        true => receiver.heartbeat().await?,
        false => receiver.batch().await?,
    };
    let context = FlowContext {
        tree,
        origin: from,
        entry_count: push.count as usize,
        apply_duration: started.elapsed(),
        // Read after the commit, so that the ack of the first slow one already says so.
        wal_state: receiver.replica.wal_state().await.ok(),
        options,
    };
    let hints = policy::consult(&*site.policy, context).await;
    Ok(Ack { vector, peers: site.peers.iter().cloned().collect(), refusal, hints })
}

struct Receiver<'a> {
    node: &'a Client,
    site: &'a Site,
    options: &'a ReplicationOptions,
    push: &'a Push,
    replica: Replica,
}

/// What the receiver now holds, and why it did not take more.
type Outcome = (Vector, Option<Refusal>);

impl Receiver<'_> {
    /// Only a heartbeat can show that this site has fallen off the sender's log. It travels alone,
    /// whereas the records that a batch finds missing may still be on their way.
    async fn heartbeat(&self) -> Result<Outcome> {
        let Self { push, options, .. } = *self;
        let stats = self.replica.stats().await?;
        let needed = match push.relaying {
            true => push.floor.clone(),
            false => push.floor.only(SiteId::of(&push.route.from)),
        };
        let backlog = push.vector.ahead_of(&stats.vector);
        let is_new = (backlog > options.seed_threshold || !stats.vector.covers(&push.floor))
            && self.site.is_newcomer(&push.route.tree, &stats.vector, &push.vector)?
            && self.can_bootstrap();
        let refusal = if stats.bootstrapping || is_new {
            Some(self.bootstrap(Reason::NewSite, push.vector.clone()).await?)
        } else if !stats.vector.covers(&needed) {
            Some(self.bootstrap(Reason::FellOff, needed).await?)
        } else {
            None
        };
        // Any heartbeat revives a shipper whose silo has died, sooner than its reminder would.
        let shipper = self.node.grain::<Shipper>((&push.route.tree, &push.route.from));
        let _ = if push.greeting { shipper.peer_is_back() } else { shipper.wake() };
        let store = self.node.grain::<HwmStore>(&push.route.tree);
        let _ = store.heard(push.route.from.clone(), push.vector.clone());
        Ok((stats.vector, refusal))
    }

    async fn batch(&self) -> Result<Outcome> {
        let Applied { vector, stop, .. } = self.apply_in_order().await?;
        let from = self.push.route.from.clone();
        let refusal = match stop {
            None => None,
            Some(Stop::Gap) => Some(Refusal::Gap),
            Some(Stop::NeedsSnapshot) => {
                Some(self.bootstrap(Reason::LostPrepares, self.push.vector.clone()).await?)
            }
            Some(Stop::Rejected { origin, seq, key, reason }) => {
                Some(self.list(DeadLetter { from, origin, seq, key: Some(key), reason }).await?)
            }
            Some(Stop::ClockAhead { origin, by }) => {
                let seq = vector.get(origin) + 1;
                let reason = format!(
                    "its author's clock is {} s ahead of the receiver's; correct the clock",
                    by.as_secs()
                );
                Some(self.list(DeadLetter { from, origin, seq, key: None, reason }).await?)
            }
        };
        Ok((vector, refusal))
    }

    /// A batch that has overtaken another, or a third site's records, waits for them a while.
    async fn apply_in_order(&self) -> Result<Applied> {
        let Self { node, site, push, .. } = *self;
        let is_early = |applied: &Applied| applied.stop == Some(Stop::Gap);
        let mut applied = site.applier.apply(node, push).await?;
        if !is_early(&applied) {
            return Ok(applied);
        }
        site.metrics.fifo_violation(&push.route.tree, &push.route.from);
        let bytes = push.records.len().try_into().unwrap_or(u32::MAX);
        let Ok(_room) = site.early_bytes.try_acquire_many(bytes) else { return Ok(applied) };
        let deadline = Instant::now() + self.options.reorder_wait;
        while is_early(&applied) && Instant::now() < deadline {
            let anything_new = LogQuery {
                after: applied.vector.clone(),
                relay: true,
                max_records: 1,
                max_bytes: 1,
                wait: deadline - Instant::now(),
            };
            if applied.vector.covers(&self.replica.read_log(anything_new).await?.vector) {
                break;
            }
            applied = site.applier.apply(node, push).await?;
        }
        Ok(applied)
    }

    fn can_bootstrap(&self) -> bool {
        self.options.auto_bootstrap && self.site.require_source(&self.push.route.from).is_ok()
    }

    async fn bootstrap(&self, reason: Reason, needed: Vector) -> Result<Refusal> {
        let coordinator = self.node.grain::<Coordinator>(&self.push.route.tree);
        let phase = match self.can_bootstrap() {
            true => coordinator.heal(self.push.route.from.clone(), reason, needed).await?,
            false => coordinator.status().await?.phase,
        };
        Ok(if phase.is_running() { Refusal::Bootstrapping } else { Refusal::FellOff })
    }

    async fn list(&self, letter: DeadLetter) -> Result<Refusal> {
        self.node.grain::<HwmStore>(&self.push.route.tree).list(letter.clone()).await?;
        Ok(Refusal::DeadLetter(letter.into()))
    }
}
