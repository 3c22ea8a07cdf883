//! Making a checkpoint: having the leaves fold the changes into new pages, and listing those.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use grainery::storage::Batch;
use grainery_model::{KeyRange, Ledger, Millis, Page, Rows};

use super::{
    commit::Switch,
    engine::{Core, Engine},
    log::Mark,
    overlay::{Overlay, Stack},
    plan::{Section, plan},
    stored::Checkpoint,
    view::View,
};
use crate::{
    Result,
    leaf::Leaf,
    link::Retry,
    pages::{self, PageId, PageRef},
    shelf::Kind,
    snapshot::Piece,
};

const PARALLEL_FOLDS: usize = 32;
const PARALLEL_OVERLAYS: usize = 3;
const SECTIONS_PER_COMMIT: usize = 8;
/// The most changes that one call to a leaf carries.
const PATCH_BYTES: usize = 256 << 10;

/// The durable state that a checkpoint is made from.
pub(super) struct Cut {
    pub view: View,
    pub ledger: Arc<Ledger>,
    weight: usize,
    end: Mark,
    marks: Vec<Mark>,
}

impl Core {
    pub fn cut(&mut self) -> Cut {
        self.pins.folding = Some(self.view.position);
        let (view, ledger, weight) = (self.view.clone(), self.durable.clone(), self.durable_weight);
        Cut { view, ledger, weight, marks: self.log.cut(), end: self.log.end.clone() }
    }
}

impl Engine {
    /// Stores every durable change, rewriting about `budget` bytes of leaves where it has a choice.
    pub async fn checkpoint(&self, budget: u64) -> Result<()> {
        let is_needed =
            |core: &Core| core.unfolded_log() > 0 || !core.view.checkpoint.stacks.is_empty();
        match self.with(|core| is_needed(core).then(|| core.cut())) {
            Some(cut) => self.rewrite(cut, budget).await,
            None => Ok(()),
        }
    }

    /// Makes a checkpoint at the same position as the last, with fewer overlays.
    pub async fn fold_overlays(&self, budget: u64) -> Result<()> {
        let last = self.core.lock().view.checkpoint.clone();
        let (ledger, end, marks) =
            (Arc::new(last.ledger.clone()), last.end.clone(), last.marks.clone());
        if last.stacks.is_empty() {
            return Ok(());
        }
        self.rewrite(
            Cut { view: View::bare(last, self.options.mode), ledger, weight: 0, end, marks },
            budget,
        )
        .await
    }

    async fn rewrite(&self, cut: Cut, budget: u64) -> Result<()> {
        let view = &cut.view;
        let (mut pages, mut overlaid) = (Vec::new(), Vec::new());
        let sections = plan(view, budget, self.options.leaf_bytes);
        for run in sections.chunk_by(|a, b| a.folds == b.folds) {
            let range = KeyRange {
                start: run[0].range.start.clone(),
                end: run[run.len() - 1].range.end.clone(),
            };
            if run[0].folds {
                let folded = self.fold(view, range).await?;
                pages.extend(self.merge_small(view, folded).await?);
            } else {
                pages.extend(view.checkpoint.pages.overlapping(&range).cloned());
                overlaid.extend(run);
            }
        }
        let stacks = stream::iter(overlaid.chunks(SECTIONS_PER_COMMIT))
            .map(|sections| self.overlay(view, sections));
        let mut stacks: Vec<_> = stacks.buffered(PARALLEL_OVERLAYS).boxed().try_concat().await?;
        stacks.retain(|stack| !stack.overlays.is_empty());
        self.switch(cut, pages, stacks, None, self.shelf.store.batch()).await.map(drop)
    }

    /// The sections' stacks, with their changes on top.
    async fn overlay(&self, view: &View, sections: &[&Section<'_>]) -> Result<Vec<Stack>> {
        let (mode, mut packed) = (self.options.mode, Vec::new());
        for Section { range, .. } in sections {
            let patches = view.changes.read().range(range, view.position).collect();
            let rows = Rows::new(mode, None, patches);
            packed.push(pages::pack(mode, rows, None, self.options.leaf_bytes));
        }
        let all = packed.concat();
        let stored = Retry::Faults.run(|| self.shelf.write_unlisted(self.id, &all)).await?;
        let mut stored = stored.into_iter();
        let stack = |(section, pages): (&&Section<'_>, Vec<Page>)| {
            let older = section.stack.iter().flat_map(|stack| stack.overlays.clone());
            let newer = pages.iter().zip(&mut stored).map(|(page, it)| Overlay::new(it, page));
            Stack { range: section.range.clone(), overlays: older.chain(newer).collect() }
        };
        Ok(sections.iter().zip(packed).map(stack).collect())
    }

    /// The pages that hold a range of the view. Those that nothing has touched stay as they are.
    pub async fn fold(&self, view: &View, range: KeyRange) -> Result<Vec<PageRef>> {
        let fold = |(n, piece): (usize, Result<Piece>)| async move {
            let piece = piece?;
            piece.check()?;
            if piece.is_plain {
                return Ok(view.page(&piece.range.start).into_iter().cloned().collect());
            } else if piece.bytes == 0 {
                return Ok(Vec::new());
            }
            let spare = || PageId::new(&self.shelf.tree, (n % PARALLEL_FOLDS) as u64);
            let leaf = &self.ctx.grain::<Leaf>(piece.page.unwrap_or_else(spare).0);
            // Building the piece again for a retry is cheaper than copying every one.
            let (range, mut first) = (&piece.range.clone(), Some(piece));
            let attempt = || {
                let first = first.take();
                async move {
                    let piece = match first {
                        Some(piece) => piece,
                        None => view.piece(&self.shelf, range, usize::MAX).await?,
                    };
                    piece.check()?;
                    Ok(leaf.fold(self.shelf.tree.clone(), self.id, piece).await?)
                }
            };
            Retry::Faults.run(attempt).await
        };
        let folds = view.pieces(&self.shelf, range, PATCH_BYTES).enumerate().map(fold);
        folds.buffered(PARALLEL_FOLDS).boxed().try_concat().await
    }

    /// Joins each run of neighbours that fits in half a leaf, if one of them is new.
    async fn merge_small(&self, old: &View, pages: Vec<PageRef>) -> Result<Vec<PageRef>> {
        let (mut runs, mut bytes) = (Vec::<Vec<PageRef>>::new(), 0);
        for page in pages {
            bytes += page.bytes;
            match runs.last_mut() {
                Some(run) if bytes <= self.options.leaf_bytes as u64 / 2 => run.push(page),
                _ => {
                    bytes = page.bytes;
                    runs.push(vec![page]);
                }
            }
        }
        let is_old = |page: &PageRef| old.page(&page.first).is_some_and(|held| held.id == page.id);
        let merge = |run: Vec<PageRef>| async move {
            if run.len() == 1 || run.iter().all(is_old) {
                return Ok(run);
            }
            let (leaf, others) = (&self.ctx.grain::<Leaf>(run[0].id.0), &run[1..]);
            let others = || others.iter().map(|page| page.id).collect();
            let absorb = || async move {
                Ok(leaf.absorb(self.shelf.tree.clone(), self.id, others()).await?)
            };
            Retry::Faults.run(absorb).await
        };
        stream::iter(runs).map(merge).buffered(PARALLEL_FOLDS).boxed().try_concat().await
    }

    /// Makes the pages the tree's, in one commit with `batch`.
    pub async fn switch(
        &self,
        Cut { view, ledger, weight, end, marks }: Cut,
        pages: Vec<PageRef>,
        stacks: Vec<Stack>,
        brought: Option<Ledger>,
        mut batch: Batch,
    ) -> Result<Arc<Checkpoint>> {
        let all = || pages.iter().chain(stacks.iter().flat_map(Stack::pages));
        let listed: BTreeSet<_> = all().map(|page| page.id).collect();
        for (mark, _) in self.shelf.all(Kind::Unlisted, &[]).await? {
            let page = self.shelf.marked_page(&mark);
            batch.writes.extend((!listed.contains(&page)).then(|| (page.key(), None)));
            batch.delete(mark);
        }
        let mut ledger = Arc::unwrap_or_clone(ledger);
        brought.iter().for_each(|brought| ledger.merge(brought));
        let checkpoint = Arc::new(Checkpoint {
            number: view.checkpoint.number + 1,
            dead_from: all().map(|page| page.dead_from).min().unwrap_or(Millis::NEVER),
            pages: pages.into(),
            end,
            marks,
            ledger,
            stacks,
            ..Checkpoint::default()
        });
        self.shelf.put_checkpoint(&mut batch, &checkpoint);
        let switch = Switch { checkpoint: checkpoint.clone(), weight, brought };
        let flushed = self.with(|core| {
            core.group.extra.push(batch);
            core.group.switch = Some(switch);
            core.flush()
        });
        flushed.await.map(|()| checkpoint)
    }
}
