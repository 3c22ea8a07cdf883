//! The frames that nodes exchange: a version byte, then MessagePack.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Fault, GrainId,
    call::{EncodedResult, WireLineage},
    transport::{MAX_FRAME_BYTES, NodeId},
};

const VERSION: u8 = 1;

/// Deeper than any frame that a node writes.
const MAX_NESTING: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) struct Frame {
    /// The sender's view version, by which news of a change spreads.
    pub view: u64,
    pub id: u64,
    pub message: Message,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// `order` counts the sender's ordered requests to this receiver.
    Request {
        order: Option<u64>,
        request: Request,
    },
    Response(Response),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Call {
        grain: GrainId,
        method: Cow<'static, str>,
        args: Bytes,
        nanos_left: u64,
        lineage: WireLineage,
    },
    Locate {
        grain: GrainId,
        view: u64,
        suggestion: NodeId,
        keeps: bool,
    },
    Release {
        grain: GrainId,
    },
    Census {
        view: u64,
        cursor: usize,
    },
    Pull {
        stream: u64,
    },
    Close {
        stream: u64,
    },
    Probe,
}

impl Request {
    /// Whether it must be handled at most once, and after those sent before it.
    pub(super) fn is_ordered(&self) -> bool {
        !matches!(self, Self::Probe | Self::Census { .. })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Reply(EncodedResult),
    /// The call did not run, because the grain is not here. It may be on this other silo.
    Elsewhere(Option<NodeId>),
    Located(NodeId),
    Hosted {
        grains: Vec<GrainId>,
        next: Option<usize>,
    },
    Items {
        items: Vec<EncodedResult>,
        last: bool,
    },
    Alive {
        view: u64,
        activations: usize,
    },
    /// The two nodes have different views, or the directory is not settled.
    NotYet,
}

impl Frame {
    pub fn encode(&self) -> Result<Bytes, Fault> {
        let payload = match &self.message {
            Message::Request { request: Request::Call { args, .. }, .. } => args.len(),
            Message::Response(Response::Reply(Ok(value))) => value.len(),
            _ => 0,
        };
        let mut bytes = Vec::with_capacity(128 + payload);
        bytes.push(VERSION);
        rmp_serde::encode::write(&mut bytes, self).map_err(Fault::codec)?;
        if bytes.len() > MAX_FRAME_BYTES {
            let size = bytes.len();
            return Err(Fault::Codec(format!(
                "{size} bytes is over the limit of {MAX_FRAME_BYTES}"
            )));
        }
        Ok(bytes.into())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        match bytes.split_first() {
            Some((&VERSION, body)) => {
                let mut reader = rmp_serde::Deserializer::from_read_ref(body);
                reader.set_max_depth(MAX_NESTING);
                Self::deserialize(&mut reader).map_err(Fault::codec)
            }
            Some((version, _)) => Err(Fault::Codec(format!(
                "the frame has version {version}, but this build speaks {VERSION}; upgrade it"
            ))),
            None => Err(Fault::codec("the frame is empty")),
        }
    }
}
