//! Protocol Buffers, with a bound on what one message can make its reader allocate.

use std::marker::PhantomData;

use bytes::Buf;
use grainery_tree::limits;
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, decode_key, skip_field},
};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

/// The largest gRPC message that is read.
pub const MAX_MESSAGE_BYTES: usize = limits::MAX_MESSAGE_BYTES + (1 << 20);

/// The most mutations, ranges or other items in one message. Two bytes on the wire can be a
/// hundred in memory, so the limit on bytes is not enough.
pub const MAX_MESSAGE_ITEMS: usize = 250_000;

/// Room for the fields that stand beside a message's list.
const MAX_FIELDS: usize = MAX_MESSAGE_ITEMS + 16;

#[derive(Default)]
pub(crate) struct Bounded<Sent, Read>(PhantomData<(Sent, Read)>);

impl<Sent, Read> Codec for Bounded<Sent, Read>
where
    Sent: Message + Default + 'static,
    Read: Message + Default + 'static,
{
    type Encode = Sent;
    type Decode = Read;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Self;

    fn encoder(&mut self) -> ProstEncoder<Sent> {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Sent, Read: Message + Default> Decoder for Bounded<Sent, Read> {
    type Item = Read;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Read>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        if message.len() > 2 * MAX_FIELDS && has_too_many_fields(&message).map_err(damaged)? {
            let why = format!("a message can hold at most {MAX_MESSAGE_ITEMS} items");
            return Err(Status::out_of_range(why));
        }
        Read::decode(message).map(Some).map_err(damaged)
    }
}

/// Looks only at the top level, which is where every list that a server reads lies.
fn has_too_many_fields(mut message: &[u8]) -> Result<bool, DecodeError> {
    for _ in 0..MAX_FIELDS {
        if message.is_empty() {
            break;
        }
        let (tag, kind) = decode_key(&mut message)?;
        skip_field(kind, tag, &mut message, DecodeContext::default())?;
    }
    Ok(!message.is_empty())
}

fn damaged(error: DecodeError) -> Status {
    Status::internal(error.to_string())
}
