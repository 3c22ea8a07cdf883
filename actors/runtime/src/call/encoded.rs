//! Calls as MessagePack, the form in which they cross between nodes.

use std::{
    borrow::Cow,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::lineage::panic_message;
use crate::{
    Access, Error, Fault, Message, Method, Result, Turn,
    cluster::{Peer, Response},
    grain::Instance,
    node::Node,
    observe::Outcome,
    time::Uptime,
};

/// Fields go by name, so that silos of different releases understand each other's values.
pub(crate) fn encode(value: &impl Serialize) -> std::result::Result<Bytes, Fault> {
    let bytes = contained(|| rmp_serde::to_vec_named(value))?;
    // With no spare capacity, `Bytes` needs no allocation of its own.
    Ok(bytes.into_boxed_slice().into())
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> std::result::Result<T, Fault> {
    contained(|| rmp_serde::from_slice(bytes))
}

/// Serde runs users' code outside any turn, where a panic would leave a slot or a peer stuck.
fn contained<T, E: Display>(
    codec: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<T, Fault> {
    match catch_unwind(AssertUnwindSafe(codec)) {
        Ok(result) => result.map_err(Fault::codec),
        Err(panic) => Err(Fault::Codec(panic_message(&*panic))),
    }
}

pub(crate) type EncodedResult = Result<Bytes, Bytes>;

fn convert<T, E, U, F>(
    result: Result<T, E>,
    value: impl FnOnce(T) -> std::result::Result<U, Fault>,
    error: impl FnOnce(E) -> std::result::Result<F, Fault>,
) -> Result<U, F> {
    match result {
        Ok(ok) => value(ok).map_err(Error::MaybeRan),
        Err(Error::Grain(own)) => Err(error(own).map_or_else(Error::MaybeRan, Error::Grain)),
        Err(Error::NotRun(fault)) => Err(Error::NotRun(fault)),
        Err(Error::MaybeRan(fault)) => Err(Error::MaybeRan(fault)),
    }
}

pub(crate) fn encode_result<T: Message, E: Message>(result: Result<T, E>) -> EncodedResult {
    convert(result, |value| encode(&value), |error| encode(&error))
}

pub(crate) fn decode_result<T: Message, E: Message>(result: EncodedResult) -> Result<T, E> {
    convert(result, |value| decode(&value), |error| decode(&error))
}

enum Answer {
    Now(EncodedResult),
    Later(BoxFuture<'static, EncodedResult>),
}

/// A [`Method`] without its types, as [`Methods::handler`](crate::Methods::handler) returns it.
#[derive(Clone, Copy)]
pub struct Handler {
    pub(crate) name: &'static str,
    pub(crate) access: Access,
    pub(crate) inline: bool,
    run: for<'a> fn(&'a mut Instance, &'a [u8]) -> BoxFuture<'a, Answer>,
}

impl Handler {
    /// The handler for the method `M` of the grain `G`.
    pub fn of<G: 'static, M: Method<G>>() -> Self {
        Self {
            name: M::NAME,
            access: M::ACCESS,
            inline: M::INLINE,
            run: |grain, args| {
                Box::pin(async move {
                    let args = match decode(args) {
                        Ok(args) => args,
                        Err(fault) => return Answer::Now(Err(Error::NotRun(fault))),
                    };
                    match M::run(Turn::new(grain), args).await.into_ready() {
                        Ok(result) => Answer::Now(encode_result(result)),
                        Err(later) => {
                            Answer::Later(Box::pin(async { encode_result(later.wait().await) }))
                        }
                    }
                })
            },
        }
    }
}

pub(crate) enum ReplyTo {
    Local(Box<dyn FnOnce(EncodedResult) + Send>),
    Remote { peer: Arc<Peer>, request: u64 },
}

impl ReplyTo {
    pub fn send(self, result: EncodedResult) {
        match self {
            Self::Local(reply) => reply(result),
            Self::Remote { peer, request } => peer.respond(request, Response::Reply(result)),
        }
    }
}

pub(crate) struct Encoded {
    pub method: Cow<'static, str>,
    pub args: Bytes,
    pub reply_to: ReplyTo,
    pub handler: Option<Handler>,
    answer: Option<Answer>,
}

impl Encoded {
    pub fn new(method: Cow<'static, str>, args: Bytes, reply_to: ReplyTo) -> Self {
        Self { method, args, reply_to, handler: None, answer: None }
    }

    pub(super) async fn run(&mut self, grain: &mut Instance) -> Outcome {
        let Some(handler) = self.handler else {
            return Outcome::NotRun(Fault::UnknownMethod(self.method.to_string()));
        };
        match self.answer.insert((handler.run)(grain, &self.args).await) {
            Answer::Now(result) => Outcome::of(result),
            Answer::Later(_) => Outcome::Ok,
        }
    }

    pub(super) fn answer(self, node: &Arc<Node>, deadline: Uptime) {
        let Self { reply_to, answer, .. } = self;
        match answer {
            Some(Answer::Now(result)) => reply_to.send(result),
            Some(Answer::Later(result)) => {
                let result = tokio::time::timeout_at(node.instant(deadline), result);
                node.tasks.spawn(async move {
                    reply_to.send(result.await.unwrap_or(Err(Error::MaybeRan(Fault::Timeout))));
                });
            }
            None => reply_to.send(Err(Error::MaybeRan(Fault::Aborted))),
        }
    }
}
