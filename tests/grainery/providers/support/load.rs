//! Writers on two sites' trees. Each owns some keys and takes numbered steps, so one scan of its
//! keys shows whether a site holds exactly what some step left, and which.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures::{TryStreamExt, future::join_all};
use grainery::{
    grpc::{ClientError, Connection, RemoteTree, proto::Mutation, tonic::Code},
    tree::{KeyRange, Value},
};
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    filler,
    plan::{COUNTERS, RECORDS, SETS},
    site::{Site, until},
};

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Overwrites its keys in turn.
    Puts,
    /// Atomically puts a new key and deletes its oldest.
    Atomic,
    /// Atomically adds a member to a set and removes the oldest.
    Members,
    Increments,
}

#[derive(Clone, Copy)]
pub struct Writer {
    pub shape: Shape,
    pub value_bytes: usize,
    /// How many steps' values are live at once.
    pub window: u64,
    pub pause_ms: u64,
}

impl Writer {
    pub const fn new(shape: Shape, value_bytes: usize, window: u64, pause_ms: u64) -> Self {
        Self { shape, value_bytes, window, pause_ms }
    }

    /// One of each shape, with small values.
    pub const fn small(pause_ms: u64) -> [Self; 4] {
        [
            Self::new(Shape::Puts, 100, 64, pause_ms),
            Self::new(Shape::Atomic, 100, 64, pause_ms),
            Self::new(Shape::Members, 16, 64, pause_ms),
            Self::new(Shape::Increments, 8, 16, pause_ms),
        ]
    }
}

type Errors = Arc<Mutex<BTreeMap<String, u64>>>;

/// A writer at work.
struct Lane {
    writer: Writer,
    prefix: String,
    home: RemoteTree,
    away: RemoteTree,
    /// The last step that was acknowledged or read.
    step: AtomicU64,
    errors: Errors,
}

impl Lane {
    fn row(&self, step: u64) -> (Bytes, Bytes) {
        let key = match self.writer.shape {
            Shape::Puts => step % self.writer.window,
            Shape::Atomic => step,
            Shape::Members | Shape::Increments => 0,
        };
        let value = [&step.to_be_bytes(), &filler(step, self.writer.value_bytes - 8)[..]].concat();
        (format!("{}{key:010}", self.prefix).into(), value.into())
    }

    async fn write(&self, step: u64) -> Result<(), ClientError> {
        let (key, value) = self.row(step);
        let oldest = || self.row(step.saturating_sub(self.writer.window));
        match self.writer.shape {
            Shape::Puts => self.home.put(key, value).await,
            Shape::Atomic => {
                self.home.atomic([Mutation::put(key, value), Mutation::delete(oldest().0)]).await
            }
            Shape::Members => {
                let writes = [Mutation::add(&key, value), Mutation::remove(&key, oldest().1)];
                self.home.atomic(writes).await
            }
            Shape::Increments => self.home.increment(key, 1).await.map(drop),
        }
    }

    fn state_after(&self, last: u64) -> Vec<(Bytes, Value)> {
        let live =
            if matches!(self.writer.shape, Shape::Increments) { 1 } else { self.writer.window };
        let mut rows: Vec<_> =
            (last.saturating_sub(live) + 1..=last).map(|n| self.row(n)).collect();
        rows.sort();
        let typed = |value| match self.writer.shape {
            Shape::Puts | Shape::Atomic => Value::Bytes(value),
            Shape::Members => Value::Member(value),
            Shape::Increments => Value::Counter(last as i64),
        };
        rows.into_iter().map(|(key, value)| (key, typed(value))).collect()
    }

    /// The step whose state the site holds, once it answers.
    async fn read(&self, tree: &RemoteTree) -> u64 {
        let rows = scan(tree, &self.prefix).await;
        let step_of = |(_, value): &(Bytes, Value)| match value {
            Value::Bytes(value) | Value::Member(value) => value.clone().get_u64(),
            Value::Counter(count) => *count as u64,
        };
        let last = rows.iter().map(step_of).max().unwrap_or(0);
        let steps = || rows.iter().map(step_of).collect::<Vec<_>>();
        assert!(
            rows == self.state_after(last),
            "{} is of no one moment: {:?}",
            self.prefix,
            steps()
        );
        last
    }

    /// Reads back after each error, and before a lost step could leave the window unseen.
    async fn keep_writing(self: Arc<Self>, stop: CancellationToken) {
        let (mut step, mut in_doubt) = (0, 0);
        while !stop.is_cancelled() {
            let written = self.write(step + 1).await;
            match &written {
                Ok(()) => step += 1,
                Err(error) => {
                    let first = || {
                        println!("a writer was told: {error}");
                        0
                    };
                    *self.errors.lock().entry(error.to_string()).or_insert_with(first) += 1;
                    in_doubt += 1;
                }
            }
            if written.is_err() || step % (self.writer.window / 2) == 0 {
                let (found, prefix) = (self.read(&self.home).await, &self.prefix);
                assert!(found >= step, "{prefix} has step {found}, but {step} was acknowledged");
                assert!(found <= step + in_doubt, "{prefix} took a step twice");
                (step, in_doubt) = (found, in_doubt - (found - step));
            }
            self.step.store(step, SeqCst);
            sleep(Duration::from_millis(self.writer.pause_ms)).await;
        }
    }

    async fn keep_watching(self: Arc<Self>, stop: CancellationToken) {
        let mut seen = 0;
        while !stop.is_cancelled() {
            let (found, prefix) = (self.read(&self.away).await, &self.prefix);
            assert!(found >= seen, "{prefix} went back from step {seen} to {found} on the peer");
            seen = found;
            let pause = self.writer.pause_ms * self.writer.window;
            stop.run_until_cancelled(sleep(Duration::from_millis(pause))).await;
        }
    }
}

pub struct Load {
    lanes: Vec<Arc<Lane>>,
    tasks: JoinSet<()>,
    stop: CancellationToken,
    errors: Errors,
}

impl Load {
    /// Runs each of the writers on both sites.
    pub async fn start(sites: [&Site; 2], writers: &[Writer]) -> Self {
        let (errors, stop) = (Errors::default(), CancellationToken::new());
        let mut load = Self { lanes: Vec::new(), tasks: JoinSet::new(), stop, errors };
        let connections = join_all(sites.map(Site::connect)).await;
        for (n, &writer) in writers.iter().flat_map(|writer| [writer; 2]).enumerate() {
            let side = n % 2;
            let tree = match writer.shape {
                Shape::Puts | Shape::Atomic => RECORDS,
                Shape::Members => SETS,
                Shape::Increments => COUNTERS,
            };
            let lane = Arc::new(Lane {
                writer,
                prefix: format!("{}/{n}-{:?}/", sites[side].plan.site, writer.shape),
                home: connections[side].tree(tree),
                away: connections[1 - side].tree(tree),
                step: AtomicU64::new(0),
                errors: load.errors.clone(),
            });
            load.tasks.spawn(lane.clone().keep_writing(load.stop.clone()));
            load.tasks.spawn(lane.clone().keep_watching(load.stop.clone()));
            load.lanes.push(lane);
        }
        load.progresses().await;
        load
    }

    /// Waits until every writer has had a new write acknowledged, and says how long that took.
    pub async fn progresses(&mut self) -> Duration {
        let before: Vec<_> = self.steps().collect();
        until("every writer to go on", async || {
            self.tasks.try_join_next().transpose().unwrap();
            self.steps().zip(&before).all(|(now, before)| now >= before + 2)
        })
        .await
    }

    /// The errors that writes have met, and how often.
    pub fn errors(&self) -> BTreeMap<String, u64> {
        self.errors.lock().clone()
    }

    /// Stops writing, and waits until both sites hold every writer's last step.
    pub async fn converges(mut self) {
        self.stop.cancel();
        until("the writers to stop", async || {
            self.tasks.join_next().await.transpose().unwrap().is_none()
        })
        .await;
        for lane in &self.lanes {
            until(&format!("{} to reach the peer", lane.prefix), async || {
                let last = lane.read(&lane.home).await;
                assert!(last >= lane.step.load(SeqCst), "{} lost a step", lane.prefix);
                lane.read(&lane.away).await == last
            })
            .await;
        }
        println!("both sites hold all {} writes", self.steps().sum::<u64>());
    }

    fn steps(&self) -> impl Iterator<Item = u64> {
        self.lanes.iter().map(|lane| lane.step.load(SeqCst))
    }
}

/// Records that are written once, and from then on live in the leaves alone.
pub struct Archive(Vec<(Bytes, Value)>);

impl Archive {
    pub async fn write(site: &Connection, rows: u64) -> Self {
        let rows: Vec<_> = (0..rows).map(|n| (format!("archive/{n:08}"), filler(n, 200))).collect();
        let puts = rows.iter().map(|(key, value)| Mutation::put(key, value));
        site.tree(RECORDS).write(puts).await.unwrap();
        Self(rows.into_iter().map(|(key, value)| (key.into(), Value::Bytes(value))).collect())
    }

    pub async fn is_on(&self, site: &Connection) -> bool {
        scan(&site.tree(RECORDS), "archive/").await == self.0
    }
}

/// Tries until the site answers, unless its error is one that will not pass.
async fn scan(tree: &RemoteTree, prefix: &str) -> Vec<(Bytes, Value)> {
    loop {
        let rows = async {
            let entries = tree.scan(KeyRange::prefix(prefix)).await?;
            entries.map_ok(|entry| (entry.key, entry.value)).try_collect().await
        };
        match rows.await {
            Ok(rows) => return rows,
            Err(ClientError::Failed { code: Code::Unavailable | Code::Aborted, .. }) => {}
            Err(ClientError::Failed { message, .. }) => panic!("reading {prefix}: {message}"),
            Err(_) => {}
        }
        sleep(Duration::from_millis(50)).await;
    }
}
