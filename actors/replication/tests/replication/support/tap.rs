//! A transport that wraps the simulated link, to watch calls and tamper with them.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use grainery_tree::{Digests, ExportId};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::*;

/// What becomes of a push.
pub enum Fate {
    Deliver,
    Fail,
    Delay(Duration),
    DelayAck(Duration),
    LoseAck,
}

/// A snapshot call, or the arrival of a stream's nth chunk.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Metadata(SnapshotRequest),
    Stream(StreamRequest),
    Chunk(usize),
    Release,
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub at: Instant,
    pub push: Push,
    /// Batches awaiting their acks as it left, itself included.
    pub in_flight: usize,
}

type PushScript = Box<dyn FnMut(&Push) -> Fate + Send>;
type CallScript = Box<dyn FnMut(&Call) -> Result<()> + Send>;
type ChunkScript = Box<dyn FnMut(Bytes) -> Option<Bytes> + Send>;

#[derive(Default)]
struct State {
    sent: Vec<Sent>,
    answers: Vec<Result<Ack>>,
    calls: Vec<(Instant, Call)>,
    in_flight: usize,
    on_push: Option<PushScript>,
    on_call: Option<CallScript>,
    on_chunk: Option<ChunkScript>,
    chunks_allowed: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<State>>);

impl Tap {
    pub fn at(
        &self,
        site: &'static str,
    ) -> impl Fn(&str, Link, ReplicationBuilder) -> ReplicationBuilder + use<> {
        let tap = self.everywhere();
        move |name, link, builder| if name == site { tap(name, link, builder) } else { builder }
    }

    pub fn everywhere(
        &self,
    ) -> impl Fn(&str, Link, ReplicationBuilder) -> ReplicationBuilder + use<> {
        let tap = self.clone();
        move |_, link, builder| builder.transport(Tapped(tap.clone(), link))
    }

    pub fn on_push(&self, script: impl FnMut(&Push) -> Fate + Send + 'static) {
        self.0.lock().on_push = Some(Box::new(script));
    }

    /// Delivers one site's pushes to another for a while, and no other pushes then or afterwards.
    pub async fn carry(&self, from: &'static str, to: &'static str) {
        self.on_push(move |Push { route, .. }| match route.from == from && route.to == to {
            true => Fate::Deliver,
            false => Fate::Fail,
        });
        sleep(3 * SECOND).await;
        self.on_push(|_| Fate::Fail);
    }

    /// Fails the pushes to and from one site, and delivers the rest.
    pub fn isolate(&self, site: &'static str) {
        self.on_push(move |Push { route, .. }| match route.from == site || route.to == site {
            true => Fate::Fail,
            false => Fate::Deliver,
        });
    }

    /// Decides the fate of batches by their number, from 0. Heartbeats are delivered.
    pub fn on_batch(&self, mut script: impl FnMut(usize) -> Fate + Send + 'static) {
        let mut numbers = 0..;
        self.on_push(move |push| match push.is_heartbeat() {
            true => Fate::Deliver,
            false => script(numbers.next().unwrap()),
        });
    }

    pub fn on_call(&self, script: impl FnMut(&Call) -> Result<()> + Send + 'static) {
        self.0.lock().on_call = Some(Box::new(script));
    }

    /// Rewrites chunks. `None` ends the stream as if it were complete.
    pub fn on_chunk(&self, script: impl FnMut(Bytes) -> Option<Bytes> + Send + 'static) {
        self.0.lock().on_chunk = Some(Box::new(script));
    }

    /// Lets this many more chunks through, and holds the rest.
    pub fn allow_chunks(&self, count: usize) {
        self.0.lock().chunks_allowed = Some(count);
    }

    pub fn allow_all_chunks(&self) {
        self.0.lock().chunks_allowed = None;
    }

    /// Stops tampering.
    pub fn open(&self) {
        let mut state = self.0.lock();
        (state.on_push, state.on_call, state.on_chunk) = (None, None, None);
        state.chunks_allowed = None;
    }

    pub fn take_sent(&self) -> Vec<Sent> {
        std::mem::take(&mut self.0.lock().sent)
    }

    pub fn take_batches(&self) -> Vec<Sent> {
        self.take_sent().into_iter().filter(|sent| !sent.push.is_heartbeat()).collect()
    }

    pub fn take_sizes(&self) -> Vec<u64> {
        self.take_batches().iter().map(|sent| sent.push.count).collect()
    }

    pub fn take_answers(&self) -> Vec<Result<Ack>> {
        std::mem::take(&mut self.0.lock().answers)
    }

    pub fn opens(&self) -> Vec<(Instant, SnapshotRequest)> {
        let open = |(at, call): &(Instant, Call)| match call {
            Call::Metadata(request) => Some((*at, request.clone())),
            _ => None,
        };
        self.0.lock().calls.iter().filter_map(open).collect()
    }

    pub fn streams(&self) -> Vec<StreamRequest> {
        let stream = |(_, call): &(Instant, Call)| match call {
            Call::Stream(request) => Some(request.clone()),
            _ => None,
        };
        self.0.lock().calls.iter().filter_map(stream).collect()
    }

    pub fn chunk_times(&self) -> Vec<Instant> {
        let calls = &self.0.lock().calls;
        calls.iter().filter(|(_, call)| matches!(call, Call::Chunk(_))).map(|(at, _)| *at).collect()
    }

    fn call(&self, call: Call) -> Result<()> {
        let mut state = self.0.lock();
        let verdict = state.on_call.as_mut().map_or(Ok(()), |script| script(&call));
        state.calls.push((Instant::now(), call));
        verdict
    }

    fn admits_a_chunk(&self) -> bool {
        let allowed = &mut self.0.lock().chunks_allowed;
        let admits = *allowed != Some(0);
        *allowed = allowed.map(|count| count.saturating_sub(1));
        admits
    }
}

#[derive(Clone)]
struct Tapped(Tap, Link);

#[async_trait]
impl PushTransport for Tapped {
    async fn push(&self, push: Push) -> Result<Ack> {
        let Self(Tap(state), link) = self;
        let weight = usize::from(!push.is_heartbeat());
        let fate = {
            let mut state = state.lock();
            state.in_flight += weight;
            let sent = Sent { at: Instant::now(), push: push.clone(), in_flight: state.in_flight };
            state.sent.push(sent);
            state.on_push.as_mut().map_or(Fate::Deliver, |script| script(&push))
        };
        let lost = Err(ReplicationError::Unavailable("the test lost it".into()));
        let answer = match fate {
            Fate::Deliver => link.push(push).await,
            Fate::Fail => lost,
            Fate::LoseAck => link.push(push).await.and(lost),
            Fate::Delay(delay) => {
                sleep(delay).await;
                link.push(push).await
            }
            Fate::DelayAck(delay) => tokio::join!(link.push(push), sleep(delay)).0,
        };
        let mut state = state.lock();
        state.in_flight -= weight;
        state.answers.push(answer.clone());
        answer
    }
}

#[async_trait]
impl SnapshotTransport for Tapped {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        self.0.call(Call::Metadata(request.clone()))?;
        self.1.metadata(request).await
    }

    async fn stream(&self, request: StreamRequest) -> Result<Chunks> {
        self.0.call(Call::Stream(request.clone()))?;
        let start = (self.0.clone(), self.1.stream(request).await?, 0);
        let chunks = futures::stream::try_unfold(start, |(tap, mut chunks, n)| async move {
            while !tap.admits_a_chunk() {
                sleep(20 * MS).await;
            }
            let Some(chunk) = chunks.next().await.transpose()? else { return Ok(None) };
            tap.call(Call::Chunk(n))?;
            let chunk = match &mut tap.0.lock().on_chunk {
                Some(script) => script(chunk),
                None => Some(chunk),
            };
            Ok(chunk.map(|chunk| (chunk, (tap, chunks, n + 1))))
        });
        Ok(chunks.boxed())
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.0.call(Call::Release)?;
        self.1.release(route, export).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.1.digests(route, ranges).await
    }
}
