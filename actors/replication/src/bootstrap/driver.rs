//! Takes a bootstrap through its phases. Every step can be repeated after a crash.

use std::sync::Arc;

use backon::BackoffBuilder;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery_runtime::{Client, Context};
use grainery_tree::{Replica, Staged, model::Hlc};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{Attempts, Coordinator, Run};
use crate::{
    Chunks, FlowContext, Phase, Progress, Reason, ReplicationError, ReplicationOptions, Result,
    Route, SnapshotRequest, StreamRequest, error::contained, flow::policy, ship::Shipper,
    site::Site, snapshot,
};

/// How many chunks are fetched while earlier ones are staged. They then share one commit.
const CHUNKS_AHEAD: usize = 8;

pub(super) struct Driver {
    ctx: Context<Coordinator>,
    node: Client,
    site: Arc<Site>,
    options: ReplicationOptions,
    route: Route,
    replica: Replica,
    token: Arc<u64>,
    run: Run,
    attempts: Attempts,
}

impl Driver {
    pub(super) fn new(
        ctx: Context<Coordinator>,
        site: Arc<Site>,
        options: ReplicationOptions,
        source: &str,
        token: Arc<u64>,
        run: Run,
    ) -> Result<Self> {
        let node = ctx.client();
        Ok(Self {
            route: Route::new(ctx.key(), &site.name, source),
            replica: Replica::open(&node, ctx.key())?,
            attempts: Attempts::new(options.bootstrap_transient_retry, *token),
            ctx,
            node,
            site,
            options,
            token,
            run,
        })
    }

    /// An error means that the stored phase could not be advanced. The phase timer tries again.
    pub(super) async fn run(mut self) -> Result<()> {
        let mut handoff_delays = self.options.bootstrap_transient_retry.delays(*self.token).build();
        loop {
            let phase = self.run.status.phase;
            let step = match phase {
                Phase::RequestingSnapshot => contained(self.request()).await,
                Phase::ApplyingSnapshot => contained(self.drain()).await,
                Phase::IncrementalHandoff => self.hand_off().await,
                Phase::Idle | Phase::LiveIncremental | Phase::Failed => break,
            };
            let Err(error) = step else { continue };
            let starts_over = error == ReplicationError::ExportGone;
            let must_finish = phase == Phase::IncrementalHandoff && self.run.ranges.is_empty();
            let delay = if must_finish && !starts_over && error.is_transient() {
                handoff_delays.next()
            } else if self.site.classifier.is_transient(&error) {
                self.attempts.after(&error)
            } else {
                None
            };
            let Some(delay) = delay else {
                self.fail(error).await?;
                continue;
            };
            if error == ReplicationError::Timeout && phase == Phase::ApplyingSnapshot {
                // The link may be too slow to carry a whole chunk in time.
                self.options.snapshot_chunk_bytes /= 4;
            }
            let Route { tree, to: source, .. } = &self.route;
            tracing::warn!(tree, source, %error, ?delay, "a bootstrap will retry");
            self.site.metrics.transient_retry(tree, source);
            self.record(|run| {
                run.status.retries = run.status.retries.saturating_add(1);
                run.status.last_error = Some(error);
                if starts_over {
                    run.status.phase = Phase::RequestingSnapshot;
                    run.status.progress = Progress::default();
                }
            })
            .await?;
            sleep(delay).await;
        }
        if let Some(export) = self.run.export {
            // The lease would lapse by itself; this only frees the source's disk sooner.
            let release = self.site.source.release(&self.node, self.route.clone(), export);
            let _ = timeout(self.options.peer_timeout, release).await;
        }
        Ok(())
    }

    fn snapshot_request(&self) -> SnapshotRequest {
        let (route, ranges) = (self.route.clone(), self.run.ranges.clone());
        SnapshotRequest { route, as_of: Hlc::ZERO, ranges }
    }

    async fn request(&mut self) -> Result<()> {
        self.site.options(&self.route.tree)?;
        if self.run.is_first {
            self.replica.set_bootstrapping(true).await?;
        }
        let open = self.site.source.open(&self.node, self.snapshot_request());
        let export = timeout(self.options.peer_timeout, open).await??;
        self.run.export = Some(export.id);
        self.site.require_mode(&self.route.tree, export.mode)?;
        if export.ranges.is_empty() != self.run.ranges.is_empty() {
            let why = "the source's export does not have the key ranges that were asked for";
            return Err(ReplicationError::Malformed(why.into()));
        }
        let staged = self.replica.begin_staging(export).await?;
        self.advance(Phase::ApplyingSnapshot, &staged).await
    }

    async fn drain(&mut self) -> Result<()> {
        let staged = self.replica.staged().await?;
        let ours = staged.filter(|staged| Some(staged.export.id) == self.run.export);
        let mut staged = ours.ok_or(ReplicationError::ExportGone)?;
        if !staged.complete {
            if !staged.cursor.is_empty() {
                self.record(|run| run.status.resumed_at_row = Some(staged.rows)).await?;
            }
            let chunks = self.fetch(&staged).await?;
            staged = self.stage(chunks, staged).await?;
        }
        self.advance(Phase::IncrementalHandoff, &staged).await
    }

    /// Fetches on a task of its own, so that the source reads while this site syncs.
    async fn fetch(&self, from: &Staged) -> Result<mpsc::Receiver<Result<Bytes>>> {
        let request = StreamRequest {
            snapshot: self.snapshot_request(),
            export: from.export.id,
            cursor: from.cursor.clone(),
            chunk_bytes: self.options.chunk_bytes(self.options.snapshot_chunk_bytes),
        };
        let limit = self.options.peer_timeout;
        let chunks = timeout(limit, self.site.source.stream(&self.node, request)).await??;
        let timely: Chunks = stream::unfold(chunks, move |mut chunks| async move {
            let next = contained(async { timeout(limit, chunks.try_next()).await? }).await;
            Some((next.transpose()?, chunks))
        })
        .boxed();
        let mut chunks = snapshot::limited(timely, &self.options);
        let (queue, fetched) = mpsc::channel(CHUNKS_AHEAD);
        self.ctx.spawn(async move {
            while let Ok(slot) = queue.reserve().await {
                let chunk = tokio::select! {
                    biased;
                    () = queue.closed() => None,
                    chunk = chunks.next() => chunk,
                };
                let Some(chunk) = chunk else { break };
                let failed = chunk.is_err();
                slot.send(chunk);
                if failed {
                    break;
                }
            }
        });
        Ok(fetched)
    }

    async fn stage(
        &mut self,
        mut fetched: mpsc::Receiver<Result<Bytes>>,
        mut staged: Staged,
    ) -> Result<Staged> {
        let mut at_once = CHUNKS_AHEAD;
        let mut arrived = Vec::new();
        while fetched.recv_many(&mut arrived, at_once).await > 0 {
            // An error is the stream's last item. What came before it is still worth keeping.
            let broke = arrived.pop_if(|last| last.is_err()).and_then(Result::err);
            let chunks: Vec<_> = arrived.drain(..).flatten().collect();
            let (before, started) = (staged.clone(), Instant::now());
            if !chunks.is_empty() {
                staged = self.site.applier.stage(&self.node, &self.route.tree, chunks).await?;
            }
            if staged.complete {
                return Ok(staged);
            }
            if staged.cursor != before.cursor {
                self.attempts.progressed();
            }
            if let Some(error) = broke {
                return Err(error);
            }
            let context = FlowContext {
                tree: &self.route.tree,
                origin: &self.route.to,
                entry_count: staged.rows.saturating_sub(before.rows).max(1) as usize,
                apply_duration: started.elapsed(),
                wal_state: self.replica.wal_state().await.ok(),
                options: &self.options,
            };
            let hints = policy::consult(&*self.site.policy, context).await;
            at_once = if hints.batch_size().is_some() { 1 } else { CHUNKS_AHEAD };
            if let Some(pause) = hints.pause() {
                sleep(pause).await;
            }
        }
        Err(ReplicationError::Incomplete)
    }

    async fn hand_off(&mut self) -> Result<()> {
        self.replica.handoff(self.run.export.ok_or(ReplicationError::ExportGone)?).await?;
        self.end(Phase::LiveIncremental, None).await?;
        tracing::info!(tree = self.route.tree, source = self.route.to, "bootstrapped");
        Ok(())
    }

    async fn fail(&mut self, error: ReplicationError) -> Result<()> {
        tracing::error!(tree = self.route.tree, source = self.route.to, %error, "a bootstrap failed");
        // This also proves that the driver is still the current one, before it discards anything.
        self.record(|run| run.status.last_error = Some(error.clone())).await?;
        self.replica.discard_staging().await?;
        // A tree that is known to lack its data stays closed, and the next heartbeat tries again.
        let asked = self.run.status.cause.as_ref().is_some_and(|by| by.reason == Reason::Operator);
        if asked || !self.site.enrolled.contains_key(&self.route.tree) {
            self.replica.set_bootstrapping(false).await?;
        }
        self.end(Phase::Failed, Some(error)).await
    }

    async fn advance(&mut self, phase: Phase, staged: &Staged) -> Result<()> {
        self.record(|run| {
            run.status.phase = phase;
            run.status.progress = staged.into();
        })
        .await
    }

    async fn end(&mut self, phase: Phase, error: Option<ReplicationError>) -> Result<()> {
        self.record(|run| {
            run.status.phase = phase;
            run.status.source = None;
            run.status.last_error = error;
        })
        .await?;
        if phase == Phase::LiveIncremental {
            for peer in &self.site.peers {
                let _ = self.node.grain::<Shipper>((&self.route.tree, peer)).greet();
            }
        }
        Ok(())
    }

    async fn record(&mut self, change: impl FnOnce(&mut Run)) -> Result<()> {
        let mut next = self.run.clone();
        change(&mut next);
        self.ctx.this().record(*self.token, next.clone()).await?;
        self.run = next;
        Ok(())
    }
}
