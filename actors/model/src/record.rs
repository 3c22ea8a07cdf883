//! The entries of a tree's log.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Millis, Mode, Tally,
    codec::{Parsed, Put, Reader},
};

const EXPIRES: u8 = 0x80;

/// Names a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TxId {
    /// When it began.
    pub began: Millis,
    /// Drawn at random.
    pub nonce: u64,
}

impl TxId {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.fixed(self.began.0);
        out.fixed(self.nonce);
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        Ok(Self { began: Millis(reader.fixed()?), nonce: reader.fixed()? })
    }
}

impl fmt::Display for TxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.began.0, self.nonce)
    }
}

/// What a write does to its key. All but `Count` first remove the versions that its author saw.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action<B = Bytes> {
    /// Adds a version with this value. It also adds a set's member.
    Put(B),
    /// Adds a tombstone.
    Delete,
    /// Adds nothing. It removes a set's member, and reaps a dead row.
    Remove,
    /// Adds an encoded [`Tally`] to its author's.
    Count(B),
}

impl<B> Action<B> {
    /// The same action, with its bytes held another way.
    #[inline]
    pub fn map<C>(self, convert: impl FnOnce(B) -> C) -> Action<C> {
        match self {
            Self::Put(value) => Action::Put(convert(value)),
            Self::Delete => Action::Delete,
            Self::Remove => Action::Remove,
            Self::Count(tally) => Action::Count(convert(tally)),
        }
    }
}

/// A write to one stored key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Op<B = Bytes> {
    /// The stored key.
    pub key: B,
    /// What happens to it.
    pub action: Action<B>,
    /// When the new version stops being visible.
    pub expires: Millis,
}

impl<B: AsRef<[u8]>> Op<B> {
    /// The bytes of its key and value.
    pub fn size(&self) -> usize {
        self.key.as_ref().len() + self.tagged().1.map_or(0, <[u8]>::len)
    }

    /// Appends it to the operations of a record.
    pub fn write(&self, out: &mut Vec<u8>) {
        let (tag, value) = self.tagged();
        let expires = self.expires != Millis::NEVER;
        out.push(if expires { tag | EXPIRES } else { tag });
        out.blob(self.key.as_ref());
        if expires {
            out.varint(self.expires.0);
        }
        if let Some(value) = value {
            out.blob(value);
        }
    }

    fn tagged(&self) -> (u8, Option<&[u8]>) {
        match &self.action {
            Action::Put(value) => (0, Some(value.as_ref())),
            Action::Delete => (1, None),
            Action::Remove => (2, None),
            Action::Count(tally) => (3, Some(tally.as_ref())),
        }
    }
}

impl<'a> Op<&'a [u8]> {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Parsed<Self> {
        let (tag, key) = (reader.byte()?, reader.blob()?);
        let expires = if tag & EXPIRES == 0 { Millis::NEVER } else { Millis(reader.varint()?) };
        let action = match tag & !EXPIRES {
            0 => Action::Put(reader.blob()?),
            1 => Action::Delete,
            2 => Action::Remove,
            3 => Action::Count(reader.blob()?),
            _ => return Err("an operation is of no known kind"),
        };
        Ok(Self { key, action, expires })
    }

    fn suits(&self, mode: Mode) -> bool {
        match self.action {
            Action::Put(_) => mode != Mode::PnCounter,
            Action::Delete => mode == Mode::Lww,
            Action::Remove => true,
            Action::Count(tally) => mode == Mode::PnCounter && Tally::decode(tally).is_some(),
        }
    }

    /// The same operation, sharing the `buffer` that it was read from.
    pub fn share(self, buffer: &Bytes) -> Op {
        let action = self.action.map(|value| buffer.slice_ref(value));
        Op { key: buffer.slice_ref(self.key), action, expires: self.expires }
    }
}

/// Operations as [`Op::write`] packs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ops<'a>(pub &'a [u8]);

impl<'a> Ops<'a> {
    /// The operations, in order.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Op<&'a [u8]>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || Op::read(&mut reader).ok())
    }

    pub(crate) fn check(self, mode: Mode) -> Parsed<()> {
        let mut reader = Reader(self.0);
        while !reader.0.is_empty() {
            if !Op::read(&mut reader)?.suits(mode) {
                return Err("an operation does not suit its merge mode");
            }
        }
        Ok(())
    }
}

/// One entry of the log. It takes one sequence number and has its whole effect in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// Operations that take effect now.
    Write(Ops<'a>),
    /// Operations that wait, unseen, for their transaction's end.
    Prepare(TxId, Ops<'a>),
    /// Applies the transaction's prepares, of which there must be this many, under its own stamp.
    Commit(TxId, u64),
    /// Drops the transaction's prepares.
    Abort(TxId),
}

impl<'a> Record<'a> {
    /// Appends it to the body of a [`Frame`](crate::Frame).
    pub fn write(&self, out: &mut Vec<u8>) {
        let (kind, tx) = match *self {
            Self::Write(_) => (0, None),
            Self::Prepare(tx, _) => (1, Some(tx)),
            Self::Commit(tx, _) => (2, Some(tx)),
            Self::Abort(tx) => (3, Some(tx)),
        };
        out.push(kind);
        tx.into_iter().for_each(|tx| tx.write(out));
        match *self {
            Self::Write(ops) | Self::Prepare(_, ops) => out.blob(ops.0),
            Self::Commit(_, prepares) => out.varint(prepares),
            Self::Abort(_) => {}
        }
    }

    /// The operations that the record itself carries.
    pub fn ops(&self) -> Ops<'a> {
        match *self {
            Self::Write(ops) | Self::Prepare(_, ops) => ops,
            Self::Commit(..) | Self::Abort(_) => Ops(&[]),
        }
    }

    pub(crate) fn read(reader: &mut Reader<'a>) -> Parsed<Self> {
        Ok(match reader.byte()? {
            0 => Self::Write(Ops(reader.blob()?)),
            1 => Self::Prepare(TxId::read(reader)?, Ops(reader.blob()?)),
            2 => Self::Commit(TxId::read(reader)?, reader.varint()?),
            3 => Self::Abort(TxId::read(reader)?),
            _ => return Err("a record is of no known kind"),
        })
    }
}
