//! Carries a connection's small calls on one stream. Those made together share a frame, a system
//! call and, at the server, a commit.

use std::{collections::BTreeMap, mem};

use futures::channel::mpsc::{UnboundedSender, unbounded};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use super::{ClientError, Result, Signed};
use crate::grpc::{
    http2::MAX_CONCURRENT_CALLS,
    proto::{Answer, Call, answer::Response, call::Request, trees_client::TreesClient},
};

const MOST_SILENT_STREAMS: u32 = 8;

#[derive(Clone, Debug)]
pub(super) struct Exchange(mpsc::Sender<Waiting>);

struct Waiting {
    request: Request,
    caller: oneshot::Sender<Result<Response>>,
}

impl Exchange {
    /// Its task ends with the last clone.
    pub fn start(stub: TreesClient<Signed>) -> Self {
        let (sender, queue) = mpsc::channel(MAX_CONCURRENT_CALLS);
        let (unanswered, last_id, silent_streams) = Default::default();
        tokio::spawn(Driver { stub, queue, unanswered, last_id, silent_streams }.run());
        Self(sender)
    }

    pub async fn call(&self, request: Request) -> Result<Response> {
        let (caller, answer) = oneshot::channel();
        let stopped = || "the runtime that opened this connection has stopped".to_owned();
        let queued = self.0.send(Waiting { request, caller }).await;
        queued.map_err(|_| ClientError::Unreachable(stopped()))?;
        answer.await.map_err(|_| ClientError::Interrupted(stopped()))?
    }
}

struct Driver {
    stub: TreesClient<Signed>,
    queue: mpsc::Receiver<Waiting>,
    unanswered: BTreeMap<u64, Waiting>,
    last_id: u64,
    /// How many streams have been opened since the last answer.
    silent_streams: u32,
}

impl Driver {
    async fn run(mut self) {
        while let Some(first) = self.queue.recv().await {
            self.last_id += 1;
            self.unanswered.insert(self.last_id, first);
            // What a stream left unanswered as it ended in good order did not run.
            self.silent_streams = 0;
            while self.unanswered.values().any(|waiting| !waiting.caller.is_closed()) {
                if let Err(error) = self.converse().await {
                    self.fail_all(&error);
                }
            }
            self.unanswered.clear();
        }
    }

    /// Runs one stream until the server ends it or every caller is gone.
    async fn converse(&mut self) -> Result<()> {
        self.silent_streams += 1;
        if self.silent_streams > MOST_SILENT_STREAMS {
            return Err(ClientError::Unreachable("it ends every stream without an answer".into()));
        }
        // It never holds more than `unanswered` does.
        let (outbox, calls) = unbounded();
        for (id, waiting) in mem::take(&mut self.unanswered) {
            self.send(&outbox, id, waiting);
        }
        let mut answers = self.stub.exchange(calls).await?.into_inner();
        let mut arrivals = Vec::new();
        loop {
            let room = MAX_CONCURRENT_CALLS - self.unanswered.len();
            tokio::select! {
                biased;
                answer = answers.message() => match answer.map_err(cut_short)? {
                    Some(answer) => self.deliver(answer),
                    None => return Ok(()),
                },
                arrived = self.queue.recv_many(&mut arrivals, room), if room > 0 => {
                    if arrived == 0 {
                        return Ok(());
                    }
                    for waiting in arrivals.drain(..) {
                        self.last_id += 1;
                        self.send(&outbox, self.last_id, waiting);
                    }
                }
            }
        }
    }

    fn send(&mut self, outbox: &UnboundedSender<Call>, id: u64, waiting: Waiting) {
        if !waiting.caller.is_closed() {
            // If the stream has ended, its answers say how.
            let _ = outbox.unbounded_send(Call { id, request: Some(waiting.request.clone()) });
            self.unanswered.insert(id, waiting);
        }
    }

    fn deliver(&mut self, answer: Answer) {
        let Some(waiting) = self.unanswered.remove(&answer.id) else { return };
        self.silent_streams = 0;
        let _ = waiting.caller.send(match answer.response {
            Some(Response::Failure(it)) => Err(Status::new(it.code.into(), it.message).into()),
            response => response.ok_or_else(ClientError::unreadable),
        });
    }

    fn fail_all(&mut self, error: &ClientError) {
        for waiting in mem::take(&mut self.unanswered).into_values() {
            let _ = waiting.caller.send(Err(error.clone()));
        }
    }
}

/// The status that ends a stream says nothing of the calls that were on it.
fn cut_short(status: Status) -> ClientError {
    match status.into() {
        ClientError::Failed { message, .. } => ClientError::Interrupted(message),
        other => other,
    }
}
