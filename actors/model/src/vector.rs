//! Who wrote a record, and how much of each writer's history a site holds.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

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

type Entry = (Origin, u64);

fn find(entries: &[Entry], origin: Origin) -> Result<usize, usize> {
    entries.binary_search_by_key(&origin, |entry| entry.0)
}

/// How a [`Vector`] differs from another: its numbers where they are not the same, 0 included.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Entry>")]
pub struct Difference(Vec<Entry>);

impl Difference {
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

impl From<Vec<Entry>> for Difference {
    fn from(mut entries: Vec<Entry>) -> Self {
        entries.sort_unstable_by_key(|&(origin, seq)| (origin, std::cmp::Reverse(seq)));
        entries.dedup_by_key(|entry| entry.0);
        Self(entries)
    }
}

/// The entries that many vectors have in common. Origins that have stopped writing never change,
/// so with them here, a vector costs only as much as those that have not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vector", into = "Vector")]
pub struct Base(Option<Arc<[Entry]>>);

impl Base {
    fn entries(&self) -> &[Entry] {
        self.0.as_deref().unwrap_or_default()
    }

    fn get(&self, origin: Origin) -> u64 {
        find(self.entries(), origin).map_or(0, |at| self.entries()[at].1)
    }

    fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// How the vector differs from this.
    pub fn difference(&self, vector: &Vector) -> Difference {
        if self.is(&vector.base) {
            return vector.own.clone();
        }
        let changed = vector.iter().filter(|(origin, seq)| self.get(*origin) != *seq);
        let absent = self.entries().iter().filter(|(origin, _)| vector.get(*origin) == 0);
        Vec::from_iter(changed.chain(absent.map(|(origin, _)| (*origin, 0)))).into()
    }

    /// The inverse of [`difference`](Self::difference).
    pub fn with(&self, difference: Difference) -> Vector {
        Vector { base: self.clone(), own: difference }
    }

    /// An equal vector that shares this base's memory.
    pub fn share(&self, vector: &Vector) -> Vector {
        self.with(self.difference(vector))
    }
}

impl From<Vector> for Base {
    fn from(vector: Vector) -> Self {
        Self((!vector.is_empty()).then(|| vector.iter().collect()))
    }
}

impl From<Base> for Vector {
    fn from(base: Base) -> Self {
        Self { base, own: Difference::default() }
    }
}

/// The highest sequence number held from each origin, with none missing below it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Entry>", into = "Vec<Entry>")]
pub struct Vector {
    base: Base,
    own: Difference,
}

impl Vector {
    /// The origin's highest number, or 0.
    #[inline]
    pub fn get(&self, origin: Origin) -> u64 {
        find(&self.own.0, origin).map_or_else(|_| self.base.get(origin), |at| self.own.0[at].1)
    }

    /// Raises the origin's number to at least `seq`.
    pub fn raise(&mut self, origin: Origin, seq: u64) {
        let own = &mut self.own.0;
        match find(own, origin) {
            Ok(at) => own[at].1 = own[at].1.max(seq),
            Err(at) if seq > self.base.get(origin) => own.insert(at, (origin, seq)),
            Err(_) => {}
        }
    }

    /// Raises each origin to the higher of the two numbers.
    pub fn join(&mut self, other: &Self) {
        let higher: Vec<_> = other.leads(self).collect();
        higher.into_iter().for_each(|(origin, seq)| self.raise(origin, seq));
    }

    /// What both vectors cover.
    pub fn meet(&self, other: &Self) -> Self {
        self.iter().map(|(origin, seq)| (origin, seq.min(other.get(origin)))).collect()
    }

    /// Whether this vector covers every record that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other.leads(self).next().is_none()
    }

    /// The entries that are higher than `other`'s. One may come twice.
    fn leads<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Entry> {
        let unsure = if self.base.is(&other.base) { &other.own.0 } else { self.base.entries() };
        let entries =
            self.own.0.iter().chain(unsure).map(|(origin, _)| (*origin, self.get(*origin)));
        entries.filter(|(origin, seq)| *seq > other.get(*origin))
    }

    /// How many records this vector covers and `other` does not.
    pub fn ahead_of(&self, other: &Self) -> u64 {
        let leads = self.iter().map(|(origin, seq)| seq.saturating_sub(other.get(origin)));
        leads.fold(0, u64::saturating_add)
    }

    /// The entries of one site's origins.
    pub fn only(&self, site: SiteId) -> Self {
        self.iter().filter(|(origin, _)| origin.site == site).collect()
    }

    /// The entries, in order of origin.
    pub fn iter(&self) -> impl Iterator<Item = (Origin, u64)> + '_ {
        let (mut base, mut own) =
            (self.base.entries().iter().peekable(), self.own.0.iter().peekable());
        let merged = std::iter::from_fn(move || {
            let earlier = base.next_if(|next| own.peek().is_none_or(|own| next.0 < own.0));
            earlier.or_else(|| own.next().inspect(|own| _ = base.next_if(|next| next.0 == own.0)))
        });
        merged.copied().filter(|(_, seq)| *seq > 0)
    }

    /// The number of origins.
    pub fn len(&self) -> usize {
        self.iter().count()
    }

    /// The number of entries that it does not share with a [`Base`].
    pub fn unshared(&self) -> usize {
        self.own.0.len()
    }

    /// Whether it covers no record.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        Difference(self.iter().collect()).write(out);
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Parsed<Self> {
        Ok(Difference::read(reader)?.0.into())
    }
}

impl PartialEq for Vector {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Vector {}

impl Hash for Vector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Vec::from_iter(self.iter()).hash(state);
    }
}

impl fmt::Debug for Vector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(origin, seq)| format!("{origin}: {seq}"))).finish()
    }
}

impl From<Vec<Entry>> for Vector {
    fn from(mut entries: Vec<Entry>) -> Self {
        entries.retain(|entry| entry.1 > 0);
        Base::default().with(entries.into())
    }
}

impl From<Vector> for Vec<Entry> {
    fn from(vector: Vector) -> Self {
        vector.iter().collect()
    }
}

impl FromIterator<Entry> for Vector {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        Vec::from_iter(entries).into()
    }
}
