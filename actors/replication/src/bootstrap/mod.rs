//! The bootstrap coordinator: one grain for each tree, so one bootstrap at a time in the cluster.
//!
//! The grain stores the phase and answers callers in short turns. A [`Driver`] task does the work.
//! The phase timer restarts a driver that has stopped, and the keepalive reminder reactivates the
//! grain after its silo has died.

mod driver;
mod limiter;
mod retry;

use std::sync::Arc;

use grainery_runtime::{Context, Deferred, Grain, Persistent, Promise, Schedule, Timer};
use grainery_tree::{ExportId, KeyRange, Replica, Stats, model::Vector};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use self::driver::Driver;
pub use self::{limiter::ReseedDecision, retry::FaultClassifier};
pub(crate) use self::{limiter::ReseedLimiter, retry::Attempts};
use crate::{
    BootstrapStatus, Cause, Phase, Reason, ReplicationError, Result,
    site::{Reach, Site},
};

/// The running or last bootstrap. Its cursor is in the staging area, with the chunks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Run {
    status: BootstrapStatus,
    /// What a repair fetches. Empty for the whole tree.
    ranges: Vec<KeyRange>,
    export: Option<ExportId>,
    /// Whether the tree is new here, so that reads must fail until the end.
    is_first: bool,
}

#[derive(Grain)]
#[grain(name = "bootstrap-coordinator", key = String)]
pub(crate) struct Coordinator {
    ctx: Context<Self>,
    run: Persistent<Run>,
    #[inject]
    site: Arc<Site>,
    /// Names the current driver, which holds the only other reference while it lives.
    token: Arc<u64>,
    phase_timer: Option<Timer>,
    failed_at: Option<Instant>,
    watchers: Vec<Promise<BootstrapStatus>>,
}

#[grainery::methods]
impl Coordinator {
    #[on_activate]
    async fn activated(&mut self) -> grainery::Result<()> {
        self.drive();
        Ok(())
    }

    /// Activating it is all that is wanted.
    #[one_way]
    pub(crate) fn wake(&mut self) {}

    /// An operator's bootstrap, or with `ranges` a repair.
    pub(crate) async fn start(&mut self, source: String, ranges: Vec<KeyRange>) -> Result<()> {
        match &self.run.status.source {
            Some(running) if *running == source && self.run.ranges == ranges => Ok(()),
            Some(running) => Err(ReplicationError::Conflict(running.clone())),
            None => {
                let reason = if ranges.is_empty() { Reason::Operator } else { Reason::Repair };
                let stats = self.replica()?.stats().await?;
                self.begin(source, reason, ranges, &stats).await
            }
        }
    }

    /// Starts a bootstrap because a push showed that the tree lacks `needed`.
    pub(crate) async fn heal(
        &mut self,
        source: String,
        reason: Reason,
        needed: Vector,
    ) -> Result<Phase> {
        let rest = self.site.options(self.ctx.key())?.bootstrap_transient_retry.max_delay;
        let as_before = self.run.status.cause.as_ref().is_some_and(|last| last.source == source);
        let just_failed = as_before && self.failed_at.is_some_and(|at| at.elapsed() < rest);
        if !self.run.status.phase.is_running() && !just_failed {
            // A bootstrap may have finished since the push was looked at.
            let stats = self.replica()?.stats().await?;
            let is_lacking = match reason {
                // Another peer's emptiness is no proof that there is nothing to fetch.
                Reason::NewSite if stats.bootstrapping => {
                    as_before || !stats.vector.covers(&needed)
                }
                Reason::NewSite => self.site.is_newcomer(self.ctx.key(), &stats.vector, &needed)?,
                _ => !stats.vector.covers(&needed),
            };
            if is_lacking {
                self.begin(source, reason, Vec::new(), &stats).await?;
            }
        }
        Ok(self.run.status.phase)
    }

    pub(crate) fn status(&self) -> BootstrapStatus {
        self.run.status.clone()
    }

    /// The status at the next change or tick, or at once if nothing is running.
    pub(crate) fn next_status(&mut self) -> Deferred<BootstrapStatus> {
        let (promise, reply) = Deferred::new();
        self.watchers.push(promise);
        if !self.run.status.phase.is_running() {
            self.tell_watchers();
        }
        reply
    }

    /// Stores the driver's next step.
    pub(crate) async fn record(&mut self, token: u64, run: Run) -> Result<()> {
        if token != *self.token {
            return Err(ReplicationError::Cancelled);
        }
        self.run.update(|stored| *stored = run).await?;
        self.tell_watchers();
        if !self.run.status.phase.is_running() {
            // After an outage, the source's next push shows that it is worth trying again.
            let is_lasting = |error: &&ReplicationError| !self.site.classifier.is_transient(error);
            let lasting = self.run.status.last_error.as_ref().filter(is_lasting);
            self.failed_at = lasting.map(|_| Instant::now());
            if let Some(timer) = self.phase_timer.take() {
                timer.cancel();
            }
            // If this fails, the reminder removes itself when it next fires.
            let _ = self.ctx.forget("keepalive").await;
        }
        Ok(())
    }

    #[reminder]
    async fn keepalive(&mut self) -> grainery::Result<()> {
        match self.run.status.phase.is_running() {
            true => self.tick().await,
            false => self.ctx.forget("keepalive").await,
        }
    }

    async fn tick(&mut self) -> grainery::Result<()> {
        self.tell_watchers();
        if Arc::strong_count(&self.token) == 1 {
            self.drive();
        }
        Ok(())
    }

    async fn begin(
        &mut self,
        source: String,
        reason: Reason,
        ranges: Vec<KeyRange>,
        stats: &Stats,
    ) -> Result<()> {
        let keepalive = self.site.options(self.ctx.key())?.keepalive;
        self.site.require_source(&source)?;
        let is_new = reason == Reason::NewSite || stats.vector.is_empty();
        let is_first = is_new && ranges.is_empty() && self.site.reach != Reach::ThisSite;
        let cause = Cause { source: source.clone(), reason, at: self.ctx.now() };
        tracing::info!(tree = self.ctx.key(), "bootstrapping, because {cause}");
        let status = BootstrapStatus {
            phase: Phase::RequestingSnapshot,
            source: Some(source),
            cause: Some(cause),
            ..BootstrapStatus::default()
        };
        // The reminder comes first, so that no stored intent is ever without one.
        self.ctx.remind("keepalive", Schedule::every(keepalive)).await?;
        self.run.update(|run| *run = Run { status, ranges, export: None, is_first }).await?;
        if is_first {
            // So that the caller's next read already fails. The driver makes sure of it.
            let _ = self.replica()?.set_bootstrapping(true).await;
        }
        self.drive();
        Ok(())
    }

    /// Starts a driver from the stored phase, if there is work to do.
    fn drive(&mut self) {
        let Some(source) = self.run.status.source.clone() else { return };
        // A tree that is no longer enrolled still has its run to bring to an end.
        let options = self.site.options(self.ctx.key()).cloned().unwrap_or_default();
        if self.phase_timer.is_none() {
            let timer = self.ctx.timer(Schedule::every(options.bootstrap_tick), Self::tick);
            self.phase_timer = Some(timer.keep_alive());
        }
        self.token = Arc::new(self.ctx.random());
        let (ctx, site, token) = (self.ctx.clone(), self.site.clone(), self.token.clone());
        let run = self.run.clone();
        self.ctx.spawn(async move {
            let tree = ctx.key().clone();
            let driven =
                async { Driver::new(ctx, site, options, &source, token, run)?.run().await };
            if let Err(error) = driven.await {
                tracing::warn!(tree, %error, "a bootstrap has stalled, and will be resumed");
            }
        });
    }

    fn tell_watchers(&mut self) {
        for watcher in self.watchers.drain(..) {
            watcher.resolve(Ok(self.run.status.clone()));
        }
    }

    fn replica(&self) -> Result<Replica> {
        Ok(Replica::open(&self.ctx.client(), self.ctx.key())?)
    }
}
