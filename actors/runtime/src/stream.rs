//! Streams that a method returns, and that its caller pulls in batches.

use std::{
    collections::BTreeMap,
    mem,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Error, Fault, Message, Never, Result, Turn,
    activation::Life,
    call::{EncodedResult, decode_result, encode_result},
    cluster::{Request, Response, Silence},
    node::Node,
    transport::NodeId,
};

const BATCH_ITEMS: usize = 256;
const BATCH_BYTES: usize = 1 << 20;

/// How many streams one silo keeps open.
const MAX_STREAMS: usize = 65_536;

/// Items from a grain, ending either after the last one or with an error.
///
/// The producer runs beside the grain's turns, as far as its consumer asks. If the activation
/// ends first, or the consumer stays away for
/// [`stream_idle`](crate::SiloOptions::stream_idle), the stream ends with [`Fault::Aborted`].
/// Dropping it frees the producer.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Streaming<T, E = Never>(BoxStream<'static, Result<T, E>>);

impl<T: Message, E: Message> Streaming<T, E> {
    /// Wraps a producer. It is not polled again after an error.
    pub fn new(items: impl Stream<Item = Result<T, E>> + Send + 'static) -> Self {
        Self(items.boxed())
    }

    /// Starts serving the stream from the activation whose turn this is.
    pub fn open<G: 'static>(self, turn: &Turn<'_, G>) -> Result<StreamHandle, E> {
        let items = self.0.map(|item| encode_result(item.map_err(Error::after_running)));
        let life = Life::current(turn.slot());
        turn.slot().node().streams.open(life, items.boxed()).map_err(Error::MaybeRan)
    }
}

impl<T, E> Stream for Streaming<T, E> {
    type Item = Result<T, E>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

/// Names an open stream on the way to its consumer.
#[derive(Debug, Serialize, Deserialize)]
pub struct StreamHandle {
    silo: NodeId,
    stream: u64,
}

impl StreamHandle {
    pub(crate) fn consume<T: Message, E: Message>(
        self,
        node: &Arc<Node>,
        patience: Duration,
    ) -> Streaming<T, E> {
        let consumer = Consumer { node: node.clone(), handle: self, patience };
        let batches = stream::unfold(Some(consumer), |consumer| async {
            let consumer = consumer?;
            let (items, last) = consumer.pull().await;
            Some((stream::iter(items), (!last).then_some(consumer)))
        });
        Streaming::new(batches.flatten().map(decode_result).fuse())
    }
}

struct Consumer {
    node: Arc<Node>,
    handle: StreamHandle,
    patience: Duration,
}

impl Consumer {
    async fn pull(&self) -> (Vec<EncodedResult>, bool) {
        let Self { node, handle: StreamHandle { silo, stream }, patience } = self;
        let response = if *silo == node.id {
            let (sender, response) = oneshot::channel();
            node.streams.pull(*stream, Box::new(move |items| drop(sender.send(items))));
            response.await.map_err(|_| Silence::Failed(Fault::Aborted))
        } else {
            node.peers.get(node, silo).ask(Request::Pull { stream: *stream }, *patience).await
        };
        let failure = match response {
            Ok(Response::Items { items, last }) => return (items, last),
            Ok(Response::Reply(Err(failure))) => failure,
            Err(Silence::Failed(Fault::Timeout)) => Error::MaybeRan(Fault::Timeout),
            _ => Error::MaybeRan(Fault::Aborted),
        };
        (vec![Err(failure)], true)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let Self { node, handle: StreamHandle { silo, stream }, .. } = self;
        if *silo == node.id {
            node.streams.close(*stream);
        } else {
            node.peers.get(node, silo).notify(Request::Close { stream: *stream });
        }
    }
}

type Respond = Box<dyn FnOnce(Response) + Send>;

/// A request for items. If it is dropped unanswered, the consumer hears that the stream is over.
struct Pull(Option<Respond>);

impl Pull {
    fn answer(&mut self, response: Response) {
        if let Some(respond) = self.0.take() {
            respond(response);
        }
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.answer(Response::Reply(Err(Error::MaybeRan(Fault::Aborted))));
    }
}

/// The streams that one silo is producing.
#[derive(Default)]
pub(crate) struct Streams(Mutex<BTreeMap<u64, (mpsc::Sender<Pull>, DropGuard)>>);

impl Streams {
    fn open(
        &self,
        life: Life,
        items: BoxStream<'static, EncodedResult>,
    ) -> std::result::Result<StreamHandle, Fault> {
        let node = life.slot.node();
        let (stream, closed) = (node.next_id(), CancellationToken::new());
        let (sender, pulls) = mpsc::channel(1);
        let mut open = self.0.lock();
        if open.len() >= MAX_STREAMS {
            return Err(Fault::Overloaded);
        }
        open.insert(stream, (sender, closed.clone().drop_guard()));
        drop(open);
        let handle = StreamHandle { silo: node.id.clone(), stream };
        let producer = Producer { life: life.clone(), stream, pulls, items };
        life.spawn(closed.run_until_cancelled_owned(producer.run()).map(drop));
        Ok(handle)
    }

    pub fn pull(&self, stream: u64, respond: Respond) {
        let pull = Pull(Some(respond));
        let producer = self.0.lock().get(&stream).map(|(pulls, _)| pulls.clone());
        if let Some(producer) = producer {
            let _ = producer.try_send(pull);
        }
    }

    pub fn close(&self, stream: u64) {
        let closed = self.0.lock().remove(&stream);
        drop(closed);
    }

    pub fn abandon(&self) {
        let open = mem::take(&mut *self.0.lock());
        drop(open);
    }
}

struct Producer {
    life: Life,
    stream: u64,
    pulls: mpsc::Receiver<Pull>,
    items: BoxStream<'static, EncodedResult>,
}

impl Producer {
    async fn run(mut self) {
        let idle = self.life.slot.node().options.stream_idle;
        while let Ok(Some(mut pull)) = timeout(idle, self.pulls.recv()).await {
            self.life.touch();
            let (items, last) = self.next_batch().await;
            pull.answer(Response::Items { items, last });
            if last {
                return;
            }
        }
    }

    /// Waits for one item, and adds those that are ready. An empty batch only tells the consumer,
    /// before its pull times out, that the producer is alive.
    async fn next_batch(&mut self) -> (Vec<EncodedResult>, bool) {
        let patience = self.life.slot.kind.options.call_timeout / 3;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        let mut next = timeout(patience, self.items.next()).await.ok();
        while let Some(item) = next {
            let size = item.as_ref().and_then(|item| Some(item.as_ref().ok()?.len()));
            batch.extend(item);
            let Some(size) = size else { return (batch, true) };
            bytes += size;
            let has_room = batch.len() < BATCH_ITEMS && bytes < BATCH_BYTES;
            next = has_room.then(|| self.items.next().now_or_never()).flatten();
        }
        (batch, false)
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.life.slot.node().streams.close(self.stream);
    }
}
