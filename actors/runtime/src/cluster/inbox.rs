//! Handles the frames that reach a node.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::sleep;
use tracing::Span;

use super::{
    Peer, Request, Response, census, directory,
    resequencer::Resequencer,
    wire::{Call, Content, Header, unpack},
};
use crate::{
    Fault, GrainId,
    activation::Launch,
    call::{Body, Encoded, Job, Lineage, ReplyTo},
    node::Node,
    transport::{Inbox, NodeId, Refusal},
};

/// How long a request waits for an earlier one that may only have been overtaken.
const GAP_PATIENCE: Duration = Duration::from_millis(250);

/// The inbox is bound before its node exists, which needs the address.
#[derive(Default)]
pub(crate) struct Mailroom(pub OnceLock<Weak<Node>>);

impl Mailroom {
    /// Handles news from a peer now, or once a paused node resumes.
    fn handle(&self, from: &NodeId, handle: impl FnOnce(Arc<Peer>) + Send + 'static) {
        let Some(node) = self.0.get().and_then(Weak::upgrade) else { return };
        let peer = node.peers.get(&node, from);
        if node.tasks.is_halted() { node.tasks.spawn(async { handle(peer) }) } else { handle(peer) }
    }
}

impl Inbox for Mailroom {
    fn deliver(&self, from: &NodeId, mut frame: Bytes) {
        self.handle(from, move |peer| match Header::take(&mut frame) {
            Ok(header) => peer.receive(header, frame),
            Err(fault) => peer.dropped(&fault),
        });
    }

    fn undelivered(&self, to: &NodeId, mut frame: Bytes, refusal: Refusal) {
        self.handle(to, move |peer| {
            peer.suspicion.notify_one();
            let header = Header::take(&mut frame);
            if let Ok(Header { content: Content::Call | Content::Request, id, .. }) = header {
                peer.bounced(id, refusal);
            }
        });
    }

    fn broken(&self, peer: &NodeId) {
        self.handle(peer, |peer| {
            peer.suspicion.notify_one();
            peer.abandon_requests();
        });
    }
}

pub(super) struct Inbound {
    requests: Resequencer<(Header, Bytes)>,
    watching_gap: bool,
    silent_sweeps: u32,
}

impl Inbound {
    pub fn new() -> Self {
        Self { requests: Resequencer::new(), watching_gap: false, silent_sweeps: 0 }
    }

    /// Counts a sweep. Returns how many whole intervals have passed without a request.
    pub fn count_sweep(&mut self) -> u32 {
        let intervals = self.silent_sweeps;
        self.silent_sweeps = intervals.saturating_add(1);
        intervals
    }
}

impl Peer {
    fn receive(self: Arc<Self>, header: Header, body: Bytes) {
        if header.view > self.node.view_version() {
            self.node.membership.hurry();
        }
        let Some(order) = header.order else { return self.open(header, body) };
        // The lock is held while serving, so that two connections cannot swap two requests.
        let mut inbound = self.inbound.lock();
        inbound.silent_sweeps = 0;
        let mut next = inbound.requests.accept(order, (header, body));
        while let Some((header, body)) = next.take().or_else(|| inbound.requests.pop()) {
            self.open(header, body);
        }
        if let Some(last) = inbound.requests.last_held().filter(|_| !inbound.watching_gap) {
            inbound.watching_gap = true;
            self.node.tasks.spawn(self.clone().give_up_on_gaps(last));
        }
    }

    async fn give_up_on_gaps(self: Arc<Self>, mut last: u64) {
        loop {
            sleep(GAP_PATIENCE).await;
            let mut inbound = self.inbound.lock();
            while let Some((header, body)) = inbound.requests.pop_through(last) {
                self.open(header, body);
            }
            let Some(later) = inbound.requests.last_held() else {
                inbound.watching_gap = false;
                return;
            };
            last = later;
        }
    }

    /// Never waits, so that the directory sees one node's requests in their order.
    fn open(self: &Arc<Self>, Header { content, id, .. }: Header, body: Bytes) {
        let opened = match content {
            Content::Call => Call::read(&body).map(|call| self.serve_call(id, call, &body)),
            Content::Request => unpack(&body).map(|request| self.serve(id, request)),
            Content::Value => return self.responded(id, Response::Reply(Ok(body))),
            Content::Response => unpack(&body).map(|response| self.responded(id, response)),
        };
        opened.unwrap_or_else(|fault| self.dropped(&fault));
    }

    fn dropped(&self, fault: &Fault) {
        tracing::error!(from = %self.id, %fault, "dropped a frame");
    }

    fn serve_call(self: &Arc<Self>, id: u64, call: Call<'_>, body: &Bytes) {
        let Call { time_left, kind, key, method, args, lineage } = call;
        let grain = GrainId { kind: kind.to_owned().into(), key: key.into() };
        let Some(slot) = self.node.hosted_slot(&grain) else {
            return self.respond(id, Response::Elsewhere(None));
        };
        let lineage = Lineage::from(lineage);
        let span = lineage.trace.map_or_else(Span::none, |trace| {
            let trace_id = format_args!("{trace:016x}");
            tracing::info_span!(parent: None, "call", %grain, method, %trace_id, from = %self.id)
        });
        let known = slot.kind.handler(method).map(|handler| Cow::Borrowed(handler.name));
        let method = known.unwrap_or_else(|| method.to_owned().into());
        let reply_to = ReplyTo::Remote { peer: self.clone(), request: id };
        let body = Body::Encoded(Box::new(Encoded::new(method, body.slice_ref(args), reply_to)));
        let deadline = self.node.uptime().after(time_left);
        let job = Job { span, ..Job::new("unknown", deadline, lineage, body) };
        if let Some(job) = job.encoded(&slot) {
            slot.submit(job, Launch::Inline);
        }
    }

    fn serve(self: &Arc<Self>, id: u64, request: Request) {
        let node = &self.node;
        let response = match request {
            Request::Locate { grain, view, suggestion, keeps } => {
                let directory = node.directory();
                let slot = node.hosted_slot(&grain).filter(|_| directory.view.version == view);
                let host =
                    slot.and_then(|slot| directory.grant(&slot, &self.id, &suggestion, keeps));
                host.map_or(Response::NotYet, Response::Located)
            }
            Request::Release { grain } => {
                return node
                    .hosted_slot(&grain)
                    .map_or((), |slot| directory::released(&slot, &self.id));
            }
            Request::Census { view, cursor } => match node.directory() {
                directory if directory.view.version == view => {
                    census::page(node, &directory, &self.id, cursor)
                }
                _ => Response::NotYet,
            },
            Request::Pull { stream } => {
                let peer = self.clone();
                return node.streams.pull(stream, Box::new(move |items| peer.respond(id, items)));
            }
            Request::Close { stream } => return node.streams.close(stream),
            Request::Probe => Response::Alive {
                view: node.view_version(),
                activations: node.budget.activations(),
            },
        };
        self.respond(id, response);
    }
}
