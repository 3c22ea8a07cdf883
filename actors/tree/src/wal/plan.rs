//! Choosing which parts of a tree a checkpoint folds, and which it only lays overlays on.

use grainery_model::KeyRange;

use super::{
    overlay::Stack,
    view::{View, packed_size},
};

const LEAVES_PER_SECTION: usize = 32;
/// Bounds what a reader of one section has to look through.
const MOST_OVERLAYS: usize = 32;

/// A range that is either folded or overlaid as a whole.
pub(super) struct Section<'a> {
    pub range: KeyRange,
    pub stack: Option<&'a Stack>,
    pub folds: bool,
}

/// What folding a section would rewrite of its leaves, and take into them.
struct Price {
    rewritten: u64,
    gained: u64,
    must_fold: bool,
}

/// Folds the sections that gain most for the bytes rewritten, to about `budget` of those.
pub(super) fn plan(view: &View, budget: u64, leaf_bytes: usize) -> Vec<Section<'_>> {
    let checkpoint = &view.checkpoint;
    if checkpoint.pages.bytes <= budget {
        return vec![Section { range: KeyRange::all(), stack: None, folds: true }];
    }
    let mut sections: Vec<_> =
        sections(view).map(|section| (price(view, &section, leaf_bytes), section)).collect();
    let mut by_worth: Vec<_> = sections.iter_mut().collect();
    by_worth
        .sort_by_key(|(price, _)| (!price.must_fold, price.rewritten * 1024 / price.gained.max(1)));
    let mut spent = 0;
    for (price, section) in by_worth {
        section.folds = price.must_fold || spent < budget;
        spent += price.rewritten;
    }
    sections.into_iter().map(|(_, section)| section).collect()
}

/// Each stack's range, and runs of the leaves between them.
fn sections(view: &View) -> impl Iterator<Item = Section<'_>> {
    let (checkpoint, mut rest) = (&view.checkpoint, Some(KeyRange::all()));
    std::iter::from_fn(move || {
        let all = rest.take()?;
        let stack = checkpoint.stack_at(&all.start);
        let range = stack.map_or_else(
            || {
                let gap = view.unbroken(&all);
                let beyond = checkpoint.pages.overlapping(&gap).nth(LEAVES_PER_SECTION);
                let end = beyond.map(|page| page.first.clone());
                KeyRange { end: end.or(gap.end), start: gap.start }
            },
            |stack| stack.range.clone(),
        );
        rest = all.after(&range);
        Some(Section { range, stack, folds: true })
    })
}

fn price(view: &View, section: &Section<'_>, leaf_bytes: usize) -> Price {
    let (checkpoint, changes) = (&view.checkpoint, view.changes.read());
    let mut leaves = checkpoint.pages.overlapping(&section.range).peekable();
    let (mut rewritten, mut gained, mut must_fold) = (0, 0, false);
    for (key, patch) in changes.range(&section.range, view.position) {
        gained += packed_size(&key, &patch) as u64;
        // An overlay holds whole rows, so a change that builds on the stored row cannot go there.
        must_fold |= !patch.onto(&checkpoint.ledger.vector).is_whole_row();
        let passed = std::iter::from_fn(|| leaves.next_if(|leaf| leaf.first <= key));
        rewritten += passed.last().map_or(0, |touched| touched.bytes);
    }
    if let Some(stack) = section.stack {
        rewritten = checkpoint.pages.overlapping(&section.range).map(|leaf| leaf.bytes).sum();
        gained += stack.pages().map(|page| page.bytes).sum::<u64>();
        must_fold |= stack.overlays.len() >= MOST_OVERLAYS;
    }
    must_fold |= gained >= rewritten.min((LEAVES_PER_SECTION * leaf_bytes) as u64);
    Price { rewritten, gained, must_fold }
}
