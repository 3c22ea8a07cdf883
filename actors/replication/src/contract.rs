//! Checks that a transport behaves as replication needs.
//!
//! Each check starts an in-memory site named [`SERVER`] and gives its node to `connect`, which
//! serves a [`Handler`] for it and returns the transport with which [`CALLER`] reaches it. They run
//! on real or paused time.
//!
//! ```
//! # use grainery_replication::{InProcess, contract};
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), contract::Violation> {
//! contract::check_snapshot_transport(async |server| {
//!     let network = InProcess::default();
//!     network.serve(contract::SERVER, &server);
//!     network
//! })
//! .await
//! # }
//! ```

use std::{fmt::Debug, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use grainery_runtime::{Client, Silo, storage::Memory};
use grainery_tree::{
    Export, ExportId, KeyRange, LogQuery, Mode, Tree, TreeError, TreeOptions, Trees, Write,
    limits::MAX_VALUE_BYTES,
    model::{Chunk, FormatError, Vector},
};
use tokio::{sync::Notify, time::timeout};

use crate::{
    Chunks, FlowContext, FlowControlPolicy, Handler, Hints, InProcess, PolicyError, Push,
    PushTransport, Replication, ReplicationError, Route, SnapshotProvider, SnapshotRequest,
    SnapshotTransport, StreamRequest, TreeSnapshots,
};

/// The id of the site that is called.
pub const SERVER: &str = "server";
/// The id of the site that calls.
pub const CALLER: &str = "caller";

const FULL: &str = "full";
const EMPTY: &str = "empty";
/// Its export gives one chunk and then hangs.
const STALLING: &str = "stalling";
const LOCAL: &str = "local";
const HINTS: Hints = Hints { suggested_batch_size: Some(7), pause_for_ms: Some(11) };
const PATIENCE: Duration = Duration::from_secs(60);

/// A rule that the transport broke.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the transport broke its contract: {0}")]
pub struct Violation(String);

macro_rules! unexpected {
    ($($error:ty),*) => {$(
        impl From<$error> for Violation {
            fn from(error: $error) -> Self {
                Self(format!("a valid call failed: {error}"))
            }
        }
    )*};
}

unexpected!(
    ReplicationError,
    TreeError,
    FormatError,
    grainery_runtime::StartError,
    tokio::time::error::Elapsed
);

type Checked = Result<(), Violation>;

fn require(holds: bool, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(Violation(rule.into())) }
}

fn fails_with<T>(
    outcome: crate::Result<T>,
    expected: impl Fn(&ReplicationError) -> bool,
    rule: &str,
) -> Checked {
    match outcome {
        Err(error) if expected(&error) => Ok(()),
        Err(error) => Err(Violation(format!("{rule}, but the error was {error:?}"))),
        Ok(_) => Err(Violation(format!("{rule}, but the call succeeded"))),
    }
}

/// Checks metadata, streams, resuming, cancelling, releasing, digests and errors.
pub async fn check_snapshot_transport<T: SnapshotTransport>(
    connect: impl AsyncFnOnce(Client) -> T,
) -> Checked {
    let cancelled = Arc::new(Notify::new());
    let server = site(SERVER, CALLER, cancelled.clone()).await?;
    let transport = connect(Client::clone(&server)).await;
    let checks = async {
        exports_cross_unchanged(&transport, &server).await?;
        an_empty_tree_has_only_a_trailer(&transport).await?;
        dropping_a_stream_cancels_it(&transport, &cancelled).await?;
        snapshot_refusals_cross_unchanged(&transport).await
    };
    timeout(PATIENCE, checks).await?
}

/// Checks batches, heartbeats, hints, concurrent pushes and errors.
pub async fn check_push_transport<T: PushTransport>(
    connect: impl AsyncFnOnce(Client) -> T,
) -> Checked {
    let server = site(SERVER, CALLER, Arc::default()).await?;
    let caller = site(CALLER, SERVER, Arc::default()).await?;
    let transport = connect(Client::clone(&server)).await;
    timeout(PATIENCE, pushes_cross_unchanged(&transport, &caller, &server)).await?
}

async fn exports_cross_unchanged(transport: &impl SnapshotTransport, server: &Client) -> Checked {
    let tree = fill(server).await?;
    let mut open = tree.begin();
    open.prepare([Write::put("prepared", "x"), Write::delete("key 001")]).await?;
    let cut = tree.stats().await?.vector;

    let whole = SnapshotRequest::whole(route(FULL));
    let metadata = transport.metadata(whole.clone()).await?;
    require(metadata.tree == FULL && metadata.source == SERVER, "metadata must name its export")?;
    require(metadata.export.vector == cut, "metadata must give the source's cut")?;

    tree.put("after the cut", "x").await?;
    let request = from_start(whole, metadata.export.id);
    let chunks = read(transport, request.clone()).await?;
    let decoded: Vec<_> = chunks.iter().map(Chunk::decode).collect::<Result<_, _>>()?;
    let linked = decoded.is_sorted_by(|before, after| before.next == after.cursor);
    require(decoded.len() > 2 && linked, "chunks must be of the size asked for, and in order")?;
    let keys: Vec<_> = decoded.iter().flat_map(Chunk::rows).map(|(key, _)| key).collect();
    require(keys.len() == 201, "the rows must be those at the cut")?;
    require(!decoded[0].prepared.is_empty(), "prepared rows must come first")?;
    let end = decoded.last().and_then(|chunk| chunk.trailer.as_ref());
    require(end.is_some_and(|end| end.vector.covers(&cut)), "a stream must end with its trailer")?;

    let cursor = decoded[1].cursor.clone();
    let rest = read(transport, StreamRequest { cursor: cursor.clone(), ..request.clone() }).await?;
    let resumed = rest.first().map(Chunk::decode).transpose()?;
    require(
        resumed.is_some_and(|chunk| chunk.cursor == cursor),
        "a stream must resume at its cursor",
    )?;

    transport.release(route(FULL), metadata.export.id).await?;
    let gone = |error: &_| *error == ReplicationError::ExportGone;
    fails_with(read(transport, request).await, gone, "a released export must be gone")?;

    let ranges = vec![KeyRange::new("key 010", "key 020"), KeyRange::starting_at("key 190")];
    let as_of = metadata.export.hlc;
    let part = SnapshotRequest { route: route(FULL), as_of, ranges: ranges.clone() };
    let Export { as_of: echoed, ranges: limited, .. } = transport.metadata(part).await?.export;
    require(
        echoed == as_of && limited == ranges,
        "ranges and the as-of time must reach the source",
    )?;

    let direct = Handler::new(server).digests(route(FULL), ranges.clone()).await?;
    same(&transport.digests(route(FULL), ranges).await?.ranges, &direct.ranges, "digests")
}

async fn an_empty_tree_has_only_a_trailer(transport: &impl SnapshotTransport) -> Checked {
    let whole = SnapshotRequest::whole(route(EMPTY));
    let export = transport.metadata(whole.clone()).await?.export;
    let chunks = read(transport, from_start(whole, export.id)).await?;
    let last = chunks.last().map(Chunk::decode).transpose()?;
    let only_trailer = |chunk: Chunk| chunk.trailer.is_some() && chunk.rows().next().is_none();
    require(last.is_some_and(only_trailer), "an empty tree's stream must still have a trailer")
}

async fn dropping_a_stream_cancels_it(
    transport: &impl SnapshotTransport,
    cancelled: &Notify,
) -> Checked {
    let whole = SnapshotRequest::whole(route(STALLING));
    let export = transport.metadata(whole.clone()).await?.export;
    let mut chunks = transport.stream(from_start(whole, export.id)).await?;
    require(chunks.try_next().await?.is_some(), "a chunk must arrive before its stream ends")?;
    drop(chunks);
    let stopped = timeout(PATIENCE / 4, cancelled.notified()).await;
    require(stopped.is_ok(), "dropping a stream must stop its source")
}

async fn snapshot_refusals_cross_unchanged(transport: &impl SnapshotTransport) -> Checked {
    for (route, expected, rule) in refused_routes() {
        let request = SnapshotRequest::whole(route.clone());
        fails_with(transport.metadata(request.clone()).await, expected, rule)?;
        fails_with(read(transport, from_start(request, ExportId(1))).await, expected, rule)?;
        fails_with(transport.digests(route, Vec::new()).await, expected, rule)?;
    }
    Ok(())
}

async fn pushes_cross_unchanged(
    transport: &impl PushTransport,
    caller: &Client,
    server: &Client,
) -> Checked {
    let tree = fill(caller).await?;
    let (mut pushes, mut after) = (Vec::new(), Vector::default());
    loop {
        let (max_records, max_bytes, wait) = (50, 1 << 20, Duration::ZERO);
        let query = LogQuery { after, relay: false, max_records, max_bytes, wait };
        let batch = tree.replica().read_log(query).await?;
        after = batch.through;
        pushes.push(Push {
            route: route(FULL),
            identity: 1,
            mode: Mode::Lww,
            records: batch.records,
            count: batch.count as u64,
            vector: batch.vector,
            floor: batch.floor,
            relaying: false,
            greeting: false,
        });
        if batch.count == 0 {
            break;
        }
    }
    let heartbeat = pushes.remove(pushes.len() - 1);
    let early = transport.push(pushes[1].clone()).await?;
    same(&early.refusal, &Some(crate::Refusal::Gap), "a refusal")?;
    // They may overtake one another, so the ordered pass is the one that must succeed.
    try_join_all(pushes.iter().map(|push| transport.push(push.clone()))).await?;
    for push in pushes {
        same(&transport.push(push).await?.refusal, &None, "an acceptance")?;
    }
    let ack = transport.push(heartbeat.clone()).await?;
    same(&(&ack.vector, ack.hints, &ack.peers), &(&after, HINTS, &vec![CALLER.into()]), "an ack")?;
    let large = Tree::open(server, FULL)?.get("large").await?;
    require(large == tree.get("large").await?, "the largest value must cross unchanged")?;

    let mismatch = ReplicationError::ModeMismatch { sender: Mode::OrSet, receiver: Mode::Lww };
    let outcome = transport.push(Push { mode: Mode::OrSet, ..heartbeat.clone() }).await;
    fails_with(outcome, |error| *error == mismatch, "a handler's error must cross unchanged")?;
    for (route, expected, rule) in refused_routes() {
        fails_with(transport.push(Push { route, ..heartbeat.clone() }).await, expected, rule)?;
    }
    Ok(())
}

type Refused = (Route, fn(&ReplicationError) -> bool, &'static str);

fn refused_routes() -> [Refused; 5] {
    let invalid = |error: &_| matches!(error, ReplicationError::Invalid(_));
    let not_enrolled = |error: &_| matches!(error, ReplicationError::NotEnrolled { .. });
    [
        (route(""), invalid, "an empty tree name must be invalid"),
        (route(" \t"), invalid, "a blank tree name must be invalid"),
        (Route::new(FULL, CALLER, ""), invalid, "an empty site id must be invalid"),
        (Route::new(FULL, CALLER, " "), invalid, "a blank site id must be invalid"),
        (route(LOCAL), not_enrolled, "a local tree must be refused as not enrolled"),
    ]
}

fn same<T: PartialEq + Debug>(got: &T, sent: &T, what: &str) -> Checked {
    require(got == sent, &format!("{what} must cross unchanged, but {sent:?} became {got:?}"))
}

fn route(tree: &str) -> Route {
    Route::new(tree, CALLER, SERVER)
}

fn from_start(snapshot: SnapshotRequest, export: ExportId) -> StreamRequest {
    StreamRequest { snapshot, export, cursor: Bytes::new(), chunk_bytes: 1024 }
}

async fn read(
    transport: &impl SnapshotTransport,
    request: StreamRequest,
) -> crate::Result<Vec<Bytes>> {
    transport.stream(request).await?.try_collect().await
}

async fn fill(node: &Client) -> Result<Tree, TreeError> {
    let tree = Tree::open(node, FULL)?;
    tree.put_many((0..200).map(|n| (format!("key {n:03}"), [n; 40]))).await?;
    tree.put("large", vec![0xA5; MAX_VALUE_BYTES]).await?;
    Ok(tree)
}

/// A site whose own shippers reach nobody, so that only the checks' calls cross the transport.
async fn site(name: &str, peer: &str, cancelled: Arc<Notify>) -> Result<Silo, Violation> {
    let small_leaves = TreeOptions { leaf_bytes: 512, ..TreeOptions::default() };
    let replication = Replication::builder(Trees::new(name).defaults(small_leaves))
        .peer(peer)
        .enrol(FULL)
        .enrol(EMPTY)
        .enrol(STALLING)
        .transport(InProcess::default())
        .snapshot_provider(Stalling { cancelled })
        .flow_policy(FixedHints)
        .build()?;
    let silo = Silo::builder().storage(Arc::new(Memory::default()));
    Ok(replication.install(silo).start().await?)
}

struct FixedHints;

#[async_trait]
impl FlowControlPolicy for FixedHints {
    async fn evaluate(&self, _: FlowContext<'_>) -> Result<Hints, PolicyError> {
        Ok(HINTS)
    }
}

struct Stalling {
    cancelled: Arc<Notify>,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

#[async_trait]
impl SnapshotProvider for Stalling {
    async fn open(&self, node: &Client, request: SnapshotRequest) -> crate::Result<Export> {
        TreeSnapshots.open(node, request).await
    }

    async fn stream(&self, node: &Client, request: StreamRequest) -> crate::Result<Chunks> {
        let stalls = request.snapshot.route.tree == STALLING;
        let chunks = TreeSnapshots.stream(node, request).await?;
        if !stalls {
            return Ok(chunks);
        }
        let guard = NotifyOnDrop(self.cancelled.clone());
        let stall = stream::once(async move {
            let _until_dropped = guard;
            std::future::pending().await
        });
        Ok(chunks.take(1).chain(stall).boxed())
    }

    async fn release(&self, node: &Client, route: Route, export: ExportId) -> crate::Result<()> {
        TreeSnapshots.release(node, route, export).await
    }

    fn supports_ranges(&self) -> bool {
        true
    }
}
