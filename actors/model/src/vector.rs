//! Who wrote a record, and how much of each writer's history a site holds.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec::{Parsed, Put, Reader};

/// A site, known by the hash of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteId(pub u64);

impl SiteId {
    /// The id of the site called `name`.
    pub fn of(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name.as_bytes()))
    }
}

/// One unbroken run of a site's writes to a tree. Its records are numbered 1, 2, 3 and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin {
    /// The site that writes.
    pub site: SiteId,
    /// Drawn at random whenever the site cannot be sure that it remembers all it wrote.
    pub incarnation: u64,
}

impl Origin {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.fixed(self.site.0);
        out.fixed(self.incarnation);
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        Ok(Self { site: SiteId(reader.fixed()?), incarnation: reader.fixed()? })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{:016x}", self.site.0, self.incarnation)
    }
}

/// The highest sequence number held from each origin, with none missing below it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(Origin, u64)>")]
pub struct Vector(Vec<(Origin, u64)>);

impl Vector {
    /// The origin's highest number, or 0.
    pub fn get(&self, origin: Origin) -> u64 {
        self.find(origin).map_or(0, |at| self.0[at].1)
    }

    /// Raises the origin's number to at least `seq`.
    pub fn raise(&mut self, origin: Origin, seq: u64) {
        match self.find(origin) {
            Ok(at) => self.0[at].1 = self.0[at].1.max(seq),
            Err(at) if seq > 0 => self.0.insert(at, (origin, seq)),
            Err(_) => {}
        }
    }

    /// Raises each origin to the higher of the two numbers.
    pub fn join(&mut self, other: &Self) {
        other.iter().for_each(|(origin, seq)| self.raise(origin, seq));
    }

    /// What both vectors cover.
    pub fn meet(&self, other: &Self) -> Self {
        self.iter().map(|(origin, seq)| (origin, seq.min(other.get(origin)))).collect()
    }

    /// Whether this vector covers every record that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(origin, seq)| seq <= self.get(origin))
    }

    /// How many records this vector covers and `other` does not.
    pub fn ahead_of(&self, other: &Self) -> u64 {
        let leads = self.iter().map(|(origin, seq)| seq.saturating_sub(other.get(origin)));
        leads.fold(0, u64::saturating_add)
    }

    /// The entries of one site's origins.
    pub fn only(&self, site: SiteId) -> Self {
        Self(self.iter().filter(|(origin, _)| origin.site == site).collect())
    }

    /// The entries, in order of origin.
    pub fn iter(&self) -> impl Iterator<Item = (Origin, u64)> + '_ {
        self.0.iter().copied()
    }

    /// The number of origins.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it covers no record.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find(&self, origin: Origin) -> Result<usize, usize> {
        self.0.binary_search_by_key(&origin, |entry| entry.0)
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.list(&self.0, |(origin, seq), out| {
            origin.write(out);
            out.varint(*seq);
        });
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        Ok(reader.list(|reader| Ok((Origin::read(reader)?, reader.varint()?)))?.into())
    }
}

impl From<Vec<(Origin, u64)>> for Vector {
    fn from(mut entries: Vec<(Origin, u64)>) -> Self {
        entries.retain(|entry| entry.1 > 0);
        entries.sort_unstable_by_key(|&(origin, seq)| (origin, std::cmp::Reverse(seq)));
        entries.dedup_by_key(|entry| entry.0);
        Self(entries)
    }
}

impl FromIterator<(Origin, u64)> for Vector {
    fn from_iter<I: IntoIterator<Item = (Origin, u64)>>(entries: I) -> Self {
        Vec::from_iter(entries).into()
    }
}
