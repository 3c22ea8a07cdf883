//! Each key's first write, packed end to end. That takes half the memory of a map of patches.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use grainery_model::{Hlc, Mode, Op, Ops, Origin, Patch, Stamp, Vector};

const CHUNK_BYTES: usize = 64 << 10;
/// A write's span, sequence number and clock reading, which come before its operation.
const HEADER_BYTES: usize = 20;
/// The most that an operation takes besides its key and value.
const FRAMING_BYTES: usize = 32;

/// Where a write lies. Later ones have higher numbers.
pub(super) type Id = u32;

/// What the writes of one frame in one commit have in common.
struct Span {
    first: Id,
    position: u64,
    origin: Origin,
    seen: Arc<Vector>,
}

#[derive(Default)]
pub(super) struct Arena {
    full: Vec<Bytes>,
    open: Vec<u8>,
    spans: Vec<Span>,
}

impl Arena {
    /// Positions must not go back, and the operation must be far smaller than a chunk.
    pub fn push(&mut self, position: u64, op: &Op<impl AsRef<[u8]>>, stamp: &Stamp<'_>) -> Id {
        if self.open.len() + HEADER_BYTES + FRAMING_BYTES + op.size() > CHUNK_BYTES {
            let full = std::mem::replace(&mut self.open, Vec::with_capacity(CHUNK_BYTES));
            self.full.push(full.into());
        }
        let (id, Stamp { origin, seq, hlc, seen }) = (self.end(), *stamp);
        let is_its = |span: &Span| {
            (span.position, span.origin) == (position, origin) && Arc::ptr_eq(&span.seen, seen)
        };
        if !self.spans.last().is_some_and(is_its) {
            self.spans.push(Span { first: id, position, origin, seen: seen.clone() });
        }
        self.open.put_u32_ne(self.spans.len() as u32 - 1);
        self.open.put_u64_ne(seq);
        self.open.put_u64_ne(hlc.0);
        op.write(&mut self.open);
        id
    }

    pub fn span_count(&self) -> usize {
        self.spans.len()
    }

    /// The lowest id that a write after this position has.
    pub fn first_after(&self, position: u64) -> Id {
        let later = self.spans.get(self.spans.partition_point(|span| span.position <= position));
        later.map_or(self.end(), |span| span.first)
    }

    /// Brings writes into the processor's cache.
    pub fn fetch(&self, ids: &[Id]) {
        let ends = ids.iter().filter_map(|id| {
            let bytes = self.chunk(*id)?.get(*id as usize % CHUNK_BYTES..)?;
            Some(bytes.first()? ^ bytes.get(64)? ^ bytes.get(128)?)
        });
        std::hint::black_box(ends.fold(0, |all, byte| all ^ byte));
    }

    #[inline]
    pub fn key(&self, id: Id) -> &[u8] {
        self.write(id).1.key
    }

    /// A write's position, operation and stamp.
    #[inline]
    pub fn write(&self, id: Id) -> (u64, Op<&[u8]>, Stamp<'_>) {
        let chunk = self.chunk(id).map_or(&self.open[..], |chunk| chunk);
        let mut bytes = &chunk[id as usize % CHUNK_BYTES..];
        let Span { position, origin, seen, .. } = &self.spans[bytes.get_u32_ne() as usize];
        let (seq, hlc) = (bytes.get_u64_ne(), Hlc(bytes.get_u64_ne()));
        let op = Ops(bytes).iter().next().expect("it was written by `push`");
        (*position, op, Stamp { origin: *origin, seq, hlc, seen })
    }

    /// A write's position and effect.
    pub fn patch(&self, mode: Mode, id: Id) -> (u64, Patch) {
        let ((position, op, stamp), mut patch) = (self.write(id), Patch::default());
        let action = op.action.map(|value| self.share(id, value));
        patch.record(mode, Op { key: Bytes::new(), action, expires: op.expires }, &stamp);
        (position, patch)
    }

    /// A part of a write, which is copied only if its chunk is still being filled.
    pub fn share(&self, id: Id, part: &[u8]) -> Bytes {
        self.chunk(id).map_or_else(|| Bytes::copy_from_slice(part), |chunk| chunk.slice_ref(part))
    }

    #[inline]
    fn chunk(&self, id: Id) -> Option<&Bytes> {
        self.full.get(id as usize / CHUNK_BYTES)
    }

    fn end(&self) -> Id {
        let end = self.full.len() * CHUNK_BYTES + self.open.len();
        end.try_into().expect("`checkpoint_bytes` is limited so that this fits")
    }
}
