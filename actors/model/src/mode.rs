//! How a tree merges concurrent writes, and how a set's members become keys.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    KeyRange,
    codec::{Parsed, Reader},
};

/// What a tree's values are, and so what becomes of concurrent writes to one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Bytes. The last writer wins.
    #[default]
    Lww,
    /// Sets. A removal undoes only the additions that it has seen.
    OrSet,
    /// Counters. Every increment counts.
    PnCounter,
}

/// Text that names no [`Mode`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a merge mode; use lww, or-set or pn-counter")]
pub struct UnknownMode(String);

impl Mode {
    const ALL: [Self; 3] = [Self::Lww, Self::OrSet, Self::PnCounter];

    /// The range of stored keys that holds a range of users' keys.
    pub fn stored_range(self, range: &KeyRange) -> KeyRange {
        let stored = |key: &Bytes| Bytes::from(member_key(key, &[]));
        match self {
            Self::OrSet => {
                KeyRange { start: stored(&range.start), end: range.end.as_ref().map(stored) }
            }
            _ => range.clone(),
        }
    }

    /// The user's key that a stored key belongs to.
    pub fn user_key(self, stored: &Bytes) -> Bytes {
        match self {
            Self::OrSet => split_member_key(stored).0,
            _ => stored.clone(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Lww => "lww",
            Self::OrSet => "or-set",
            Self::PnCounter => "pn-counter",
        }
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        Self::ALL.get(usize::from(reader.byte()?)).copied().ok_or("its merge mode is unknown")
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        Self::ALL.into_iter().find(|mode| mode.name() == text).ok_or(UnknownMode(text.into()))
    }
}

/// The stored key of a set's member. These sort by set, then by member.
pub fn member_key(set: &[u8], member: &[u8]) -> Vec<u8> {
    let mut stored = Vec::with_capacity(set.len() + member.len() + 2);
    for &byte in set {
        stored.push(byte);
        if byte == 0 {
            stored.push(1);
        }
    }
    stored.extend([0, 0]);
    stored.extend(member);
    stored
}

/// The set and the member that [`member_key`] joined.
pub fn split_member_key(stored: &Bytes) -> (Bytes, Bytes) {
    let end = stored.windows(2).position(|pair| pair == [0, 0]).unwrap_or(stored.len());
    let (set, member) = (stored.slice(..end), stored.slice(stored.len().min(end + 2)..));
    if !set.contains(&0) {
        return (set, member);
    }
    let unescaped = (0..end).filter(|&at| at == 0 || set[at - 1] != 0).map(|at| set[at]);
    (unescaped.collect(), member)
}
