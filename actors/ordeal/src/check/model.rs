//! What a cell should show, worked out from nothing but the list of writes to it.
//!
//! There are no versions, tallies, pages or merges here. So a site must show the same whether its
//! records came by pushes, by a snapshot, or from its own log after a crash.

use std::rc::Rc;

use grainery_tree::model::{Hlc, Millis, Origin};

use crate::evidence::{Cell, Dot, Marks, Shown, Verb};

/// One write to one cell, as it took effect.
#[derive(Clone, Debug)]
pub(super) struct Effect {
    pub cell: Cell,
    pub verb: Verb,
    pub expires: Millis,
    /// The record that made it visible, and that record's clock reading.
    pub dot: Dot,
    pub hlc: Hlc,
    /// The writes that it replaces: those of these records, and earlier ones of its own. An
    /// increment replaces none, unless it found its counter expired.
    pub replaces: Option<Rc<Marks>>,
    /// A prepared increment looked at its counter before its transaction's other writes counted.
    pub spares_own_record: bool,
}

impl Effect {
    pub fn is_within(&self, marks: &Marks) -> bool {
        self.dot.1 <= marks.of(self.dot.0)
    }

    /// Of two concurrent writes, the higher wins.
    pub fn rank(&self) -> (Hlc, Origin) {
        (self.hlc, self.dot.0)
    }

    fn undoes(&self, earlier: &Self) -> bool {
        let is_own = earlier.dot == self.dot && !self.spares_own_record;
        self.replaces.as_ref().is_some_and(|replaced| is_own || earlier.is_within(replaced))
    }
}

/// The held writes that no held write replaces, oldest first. `effects` are in causal order.
pub(super) fn standing<'a>(effects: &'a [Rc<Effect>], held: &Marks) -> Vec<&'a Effect> {
    let held: Vec<_> =
        effects.iter().map(Rc::as_ref).filter(|effect| effect.is_within(held)).collect();
    let stands = |at: &usize| !held[at + 1..].iter().any(|later| later.undoes(held[*at]));
    (0..held.len()).filter(stands).map(|at| held[at]).filter(|e| e.verb != Verb::Remove).collect()
}

/// The standing write that decides a cell's value and its expiry.
pub(super) fn winner<'a>(standing: &[&'a Effect]) -> Option<&'a Effect> {
    standing.iter().copied().max_by_key(|effect| effect.rank())
}

pub(super) fn value(effects: &[Rc<Effect>], held: &Marks, now: Millis) -> Option<Shown> {
    let standing = standing(effects, held);
    if let Verb::Put(value) = &winner(&standing).filter(|winner| winner.expires > now)?.verb {
        return Some(Shown::Value(value.clone()));
    }
    let amounts = standing.iter().filter_map(|effect| match effect.verb {
        Verb::Increment(amount) => Some(amount),
        _ => None,
    });
    amounts.reduce(|sum, amount| sum + amount).map(Shown::Count)
}
