//! The frames that nodes exchange: a fixed header, then a body.
//!
//! Calls and their values are laid out by hand, as they are nearly all of the traffic. Every other
//! body is MessagePack. `docs/cluster.md` gives the layout.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Fault, GrainId,
    call::{EncodedResult, WireLineage},
    transport::{MAX_FRAME_BYTES, NodeId},
};

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 26;
const UNORDERED: u64 = u64::MAX;

/// Deeper than any frame that a node writes.
const MAX_NESTING: usize = 64;

/// What a frame's body is.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Call,
    Request,
    /// What a call returned, if it succeeded.
    Value,
    Response,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub content: Content,
    /// The sender's view version, by which news of a change spreads.
    pub view: u64,
    pub id: u64,
    /// Counts the sender's ordered requests to this receiver.
    pub order: Option<u64>,
}

impl Header {
    /// Leaves the body in `frame`.
    pub fn take(frame: &mut Bytes) -> Result<Self, Fault> {
        if let Some(version) = frame.first().filter(|version| **version != VERSION) {
            return Err(Fault::Codec(format!(
                "the frame has version {version}, but this build speaks {VERSION}; upgrade it"
            )));
        }
        let mut fields = frame.get(1..HEADER_BYTES).ok_or_else(malformed)?;
        let contents = [Content::Call, Content::Request, Content::Value, Content::Response];
        let content = *contents.get(usize::from(fields.get_u8())).ok_or_else(malformed)?;
        let (view, id, order) = (fields.get_u64(), fields.get_u64(), fields.get_u64());
        frame.advance(HEADER_BYTES);
        Ok(Self { content, view, id, order: (order != UNORDERED).then_some(order) })
    }
}

/// A frame whose header is yet to be filled in, so that its body can be written outside any lock.
pub(super) struct Draft(Vec<u8>);

impl Draft {
    fn new(content: Content, body_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(HEADER_BYTES + body_bytes);
        bytes.extend([VERSION, content as u8]);
        bytes.resize(HEADER_BYTES, 0);
        Self(bytes)
    }

    fn packed(content: Content, body: &impl Serialize) -> Result<Self, Fault> {
        let mut draft = Self::new(content, 0);
        rmp_serde::encode::write(&mut draft.0, body).map_err(Fault::codec)?;
        Ok(draft)
    }

    pub fn seal(mut self, view: u64, id: u64, order: Option<u64>) -> Result<Bytes, Fault> {
        let size = self.0.len();
        if size > MAX_FRAME_BYTES {
            let why = format!("{size} bytes is over the limit of {MAX_FRAME_BYTES}");
            return Err(Fault::Codec(why));
        }
        let mut fields = &mut self.0[2..HEADER_BYTES];
        [view, id, order.unwrap_or(UNORDERED)].into_iter().for_each(|n| fields.put_u64(n));
        // With no spare capacity, `Bytes` needs no allocation of its own.
        Ok(self.0.into_boxed_slice().into())
    }
}

pub(super) struct Call<'a> {
    pub time_left: Duration,
    pub kind: &'a str,
    pub key: &'a str,
    pub method: &'a str,
    pub args: &'a [u8],
    pub lineage: WireLineage,
}

impl<'a> Call<'a> {
    pub fn draft(&self) -> Result<Draft, Fault> {
        const EMPTY_LINEAGE_BYTES: usize = 4;
        let parts = [self.kind.as_bytes(), self.key.as_bytes(), self.method.as_bytes(), self.args];
        let size: usize = parts.iter().map(|part| 4 + part.len()).sum();
        let mut draft = Draft::new(Content::Call, 8 + size + EMPTY_LINEAGE_BYTES);
        draft.0.put_u64(self.time_left.as_nanos().try_into().unwrap_or(u64::MAX));
        for part in parts {
            // A length that does not fit makes a frame that `seal` refuses.
            draft.0.put_u32(part.len() as u32);
            draft.0.extend_from_slice(part);
        }
        rmp_serde::encode::write(&mut draft.0, &self.lineage).map_err(Fault::codec)?;
        Ok(draft)
    }

    pub fn read(mut body: &'a [u8]) -> Result<Self, Fault> {
        let time_left = Duration::from_nanos(body.try_get_u64().map_err(|_| malformed())?);
        let mut part = || {
            let length = body.try_get_u32().ok()?;
            body.split_off(..length as usize)
        };
        let mut text = || part().and_then(|part| str::from_utf8(part).ok()).ok_or_else(malformed);
        let (kind, key, method) = (text()?, text()?, text()?);
        let args = part().ok_or_else(malformed)?;
        Ok(Self { time_left, kind, key, method, args, lineage: unpack(body)? })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Locate { grain: GrainId, view: u64, suggestion: NodeId, keeps: bool },
    Release { grain: GrainId },
    Census { view: u64, cursor: usize },
    Pull { stream: u64 },
    Close { stream: u64 },
    Probe,
}

impl Request {
    /// Whether it must be handled at most once, and after those sent before it.
    pub(super) fn is_ordered(&self) -> bool {
        !matches!(self, Self::Probe | Self::Census { .. })
    }

    pub(super) fn draft(&self) -> Result<Draft, Fault> {
        Draft::packed(Content::Request, self)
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

impl Response {
    pub(super) fn draft(&self) -> Result<Draft, Fault> {
        let Self::Reply(Ok(value)) = self else { return Draft::packed(Content::Response, self) };
        let mut draft = Draft::new(Content::Value, value.len());
        draft.0.extend_from_slice(value);
        Ok(draft)
    }
}

pub(super) fn unpack<T: DeserializeOwned>(body: &[u8]) -> Result<T, Fault> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(body);
    reader.set_max_depth(MAX_NESTING);
    T::deserialize(&mut reader).map_err(Fault::codec)
}

fn malformed() -> Fault {
    Fault::codec("the frame is malformed")
}
