//! Telling observers what has changed.

use bytes::Bytes;
use grainery_model::{Action, Hlc, Millis, Mode, Op, Origin, Row, Stamp, Tally, split_member_key};

/// Hears of every change to the site's trees: its own writes, those pushed by other sites, and
/// what a bootstrap, repair or restore brings.
///
/// It is called on the silo that hosts the tree's log, in order, once the change is durable. A
/// change made just before that silo dies may go unreported. Writers wait for it, so hand slow
/// work to a channel or a grain.
pub trait TreeObserver: Send + Sync + 'static {
    /// `tree` is the tree's own name, never an alias.
    fn changed(&self, tree: &str, change: &Change);
}

impl<F: Fn(&str, &Change) + Send + Sync + 'static> TreeObserver for F {
    fn changed(&self, tree: &str, change: &Change) {
        self(tree, change);
    }
}

/// A write that was applied. One from another site may still lose to a later-stamped write here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The key.
    pub key: Bytes,
    /// What was done to it.
    pub kind: ChangeKind,
    /// Who did it. For a key that a bootstrap removed, this is who wrote it last.
    pub origin: Origin,
    /// When.
    pub hlc: Hlc,
}

/// What a write did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// Stored this value.
    Put(Bytes),
    /// Deleted the value or the counter.
    Deleted,
    /// Added this member to the set.
    Added(Bytes),
    /// Removed this member from the set.
    Removed(Bytes),
    /// Added this amount to the counter.
    Incremented(i64),
}

impl Change {
    /// What an operation means to users. Reaping a key that was already gone means nothing.
    pub(crate) fn of_op(mode: Mode, op: &Op, stamp: &Stamp<'_>) -> Option<Self> {
        let kind = match &op.action {
            Action::Put(value) => ChangeKind::Put(value.clone()),
            Action::Remove if mode != Mode::OrSet => return None,
            Action::Delete | Action::Remove => ChangeKind::Deleted,
            Action::Count(tally) => {
                Tally::decode(tally)?.amount().map_or(ChangeKind::Deleted, ChangeKind::Incremented)
            }
        };
        Some(Self::new(mode, &op.key, kind, stamp.origin, stamp.hlc))
    }

    /// What replacing one row by another means to users.
    pub(crate) fn between(
        mode: Mode,
        key: &Bytes,
        old: Row,
        new: Row,
        now: Millis,
    ) -> Option<Self> {
        let (origin, hlc) = new.winner().or(old.winner()).map(|last| (last.origin, last.hlc))?;
        let kind = if mode == Mode::PnCounter {
            let (old, new) = (old.counter(now), new.counter(now));
            let by = new.map(|new| new.wrapping_sub(old.unwrap_or(0)));
            (old != new).then(|| by.map_or(ChangeKind::Deleted, ChangeKind::Incremented))?
        } else {
            let (old, new) = (old.into_live(|| now), new.into_live(|| now));
            let differs = old != new;
            differs.then(|| {
                new.and_then(|new| new.value).map_or(ChangeKind::Deleted, ChangeKind::Put)
            })?
        };
        Some(Self::new(mode, key, kind, origin, hlc))
    }

    fn new(mode: Mode, stored: &Bytes, kind: ChangeKind, origin: Origin, hlc: Hlc) -> Self {
        if mode != Mode::OrSet {
            return Self { key: stored.clone(), kind, origin, hlc };
        }
        let (key, member) = split_member_key(stored);
        let kind = match kind {
            ChangeKind::Deleted => ChangeKind::Removed(member),
            _ => ChangeKind::Added(member),
        };
        Self { key, kind, origin, hlc }
    }
}
