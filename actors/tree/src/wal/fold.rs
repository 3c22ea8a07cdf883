//! Checkpoints: having the leaves fold the changes into new pages, and deleting the old ones.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery::{Fault, storage::Batch};
use grainery_model::{ExportId, KeyRange, Ledger};
use tokio::time::timeout;

use super::{
    commit::Switch,
    engine::{Core, Engine, Pending},
    log::Mark,
    stored::Checkpoint,
    view::View,
};
use crate::{
    Result, TreeError,
    leaf::Leaf,
    link::Retry,
    pages::{PageId, PageRef},
    shelf::{self, Kind},
    snapshot::Piece,
    staging::Slot,
};

const PARALLEL_FOLDS: usize = 32;
/// The most changes that one call to a leaf carries.
const PATCH_BYTES: usize = 512 << 10;
const DELETES_PER_COMMIT: usize = 64;
const MOST_CHORES: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Work that a caller has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Chore {
    Checkpoint,
    Install(Slot, ExportId),
}

/// The durable state that a checkpoint is made from.
pub(super) struct Cut {
    pub view: View,
    pub ledger: Arc<Ledger>,
    weight: usize,
    end: Mark,
    marks: Vec<Mark>,
}

impl Core {
    pub fn has_a_chore(&self) -> bool {
        !self.chores.is_empty() || self.is_due_a_checkpoint() || self.has_garbage()
    }

    fn is_due_a_checkpoint(&self) -> bool {
        let unfolded = self.unfolded_log();
        unfolded > 0
            && (self.durable_weight >= self.options.checkpoint_bytes
                || unfolded >= self.options.wal_max_bytes / 2
                || self.condemned > self.view.checkpoint.end.position
                || self.waits_for_a_checkpoint())
    }

    fn has_garbage(&self) -> bool {
        !self.retired.is_empty() || self.kept.keys().any(|number| !self.pins.uses(*number))
    }

    /// The current checkpoint, and the older ones that readers may use.
    pub fn live_checkpoints(&self) -> Vec<Arc<Checkpoint>> {
        self.kept.values().chain([&self.view.checkpoint]).cloned().collect()
    }

    pub fn cut(&mut self) -> Cut {
        self.pins.folding = Some(self.view.position);
        let (view, ledger, weight) = (self.view.clone(), self.durable.clone(), self.durable_weight);
        Cut { view, ledger, weight, marks: self.log.cut(), end: self.log.end.clone() }
    }
}

impl Engine {
    pub fn request(&self, chore: Chore) -> Result<Pending<()>> {
        let (promise, reply) = Pending::new();
        self.with(|core| {
            core.by_name()?.chores.retain(|(_, promise)| !promise.is_abandoned());
            if core.chores.len() >= MOST_CHORES {
                return Err(TreeError::Unavailable(Fault::Overloaded));
            }
            core.chores.push((chore, promise));
            // It may be pausing after a failure.
            self.wake_folder.notify_one();
            Ok(reply)
        })
    }

    pub async fn fold_forever(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let (chore, promises, sleeps) = {
                let mut core = self.core.lock();
                core.folder_sleeps = !core.has_a_chore();
                let asked = core.chores.first().map(|(chore, _)| *chore);
                let chore = asked.or(core.is_due_a_checkpoint().then_some(Chore::Checkpoint));
                let alike = core.chores.extract_if(.., |(asked, _)| Some(*asked) == chore);
                (chore, alike.map(|(_, promise)| promise).collect::<Vec<_>>(), core.folder_sleeps)
            };
            if sleeps {
                self.wake_folder.notified().await;
                continue;
            }
            let done = match chore {
                Some(Chore::Install(slot, id)) => self.install(slot, id).await,
                Some(Chore::Checkpoint) => self.checkpoint().await,
                None => Ok(()),
            };
            self.with(|core| {
                (core.pins.folding, core.installing) = (None, None);
                if chore == Some(Chore::Checkpoint) {
                    core.fold_error = done.clone().err();
                }
            });
            let swept = self.sweep(done.is_err()).await;
            let is_unasked = promises.is_empty();
            for promise in promises {
                promise.resolve(done.clone().map_err(Into::into));
            }
            let Some(error) = done.err().filter(|_| is_unasked).or(swept.err()) else {
                pause = FIRST_PAUSE;
                continue;
            };
            tracing::warn!(tree = self.shelf.tree, %error, "a checkpoint failed, and will be tried again");
            if self.core.lock().chores.is_empty() {
                let _ = timeout(pause, self.wake_folder.notified()).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    async fn checkpoint(&self) -> Result<()> {
        let cut = self.with(|core| (core.unfolded_log() > 0).then(|| core.cut()));
        let Some(cut) = cut else { return Ok(()) };
        let pages = self.fold(&cut.view, KeyRange::all()).await?;
        self.switch(cut, pages, None, self.shelf.store.batch()).await.map(drop)
    }

    /// The pages that hold a range of the view. Those that nothing has touched stay as they are.
    pub async fn fold(&self, view: &View, range: KeyRange) -> Result<Vec<PageRef>> {
        let fold = |(n, piece): (usize, Piece)| async move {
            if piece.is_plain {
                return Ok(view.page(&piece.range.start).into_iter().cloned().collect());
            } else if piece.page.is_none() && piece.patches.is_empty() {
                return Ok(Vec::new());
            }
            let spare = || PageId::new(&self.shelf.tree, (n % PARALLEL_FOLDS) as u64);
            let leaf = &self.ctx.grain::<Leaf>(piece.page.unwrap_or_else(spare).0);
            // Building the piece again for a retry is cheaper than copying every one.
            let (range, mut first) = (piece.range.clone(), Some(piece));
            let attempt = || {
                let piece = first.take().unwrap_or_else(|| view.piece(&range, usize::MAX));
                async move { Ok(leaf.fold(self.shelf.tree.clone(), self.id, piece).await?) }
            };
            Retry::Faults.run(attempt).await
        };
        let folds = stream::iter(view.pieces(range, PATCH_BYTES).enumerate()).map(fold);
        folds.buffered(PARALLEL_FOLDS).boxed().try_concat().await
    }

    /// Joins each run of neighbours that fits in half a leaf, if one of them is new.
    async fn merge_small(
        &self,
        pages: Vec<PageRef>,
        old: &BTreeSet<PageId>,
    ) -> Result<Vec<PageRef>> {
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
        let merge = |run: Vec<PageRef>| async move {
            if run.len() == 1 || run.iter().all(|page| old.contains(&page.id)) {
                return Ok(run);
            }
            let (leaf, others) = (&self.ctx.grain::<Leaf>(run[0].id.0), &run[1..]);
            let others = || others.iter().map(|page| page.id).collect();
            Retry::Faults
                .run(|| async move {
                    Ok(leaf.absorb(self.shelf.tree.clone(), self.id, others()).await?)
                })
                .await
        };
        stream::iter(runs).map(merge).buffered(PARALLEL_FOLDS).boxed().try_concat().await
    }

    /// Makes the pages the tree's, in one commit with `batch`.
    pub async fn switch(
        &self,
        cut: Cut,
        mut pages: Vec<PageRef>,
        brought: Option<Ledger>,
        mut batch: Batch,
    ) -> Result<Arc<Checkpoint>> {
        let Cut { view, ledger, weight, end, marks } = cut;
        let old: BTreeSet<_> = view.checkpoint.pages.iter().map(|page| page.id).collect();
        // A handoff has already said which staged pages it keeps.
        if brought.is_none() {
            pages = self.merge_small(pages, &old).await?;
        }
        let listed: BTreeSet<_> = pages.iter().map(|page| page.id).collect();
        for (mark, _) in self.shelf.all(Kind::Unlisted, &[]).await? {
            let page = self.marked_page(&mark);
            batch.writes.extend((!listed.contains(&page)).then(|| (page.key(), None)));
            batch.delete(mark);
        }
        let mut ledger = Arc::unwrap_or_clone(ledger);
        brought.iter().for_each(|brought| ledger.merge(brought));
        let number = view.checkpoint.number + 1;
        let checkpoint = Arc::new(Checkpoint { number, end, marks, ledger, pages: pages.into() });
        self.shelf.put_checkpoint(&mut batch, &checkpoint);
        let switch = Switch { checkpoint: checkpoint.clone(), weight, brought };
        let flushed = self.with(|core| {
            core.group.extra.push(batch);
            core.group.switch = Some(switch);
            core.flush()
        });
        flushed.await.map(|()| checkpoint)
    }

    /// Deletes the checkpoints that nobody reads, with the pages that only they list.
    async fn sweep(&self, after_failure: bool) -> Result<()> {
        // If it was the commit that failed, it may yet list the pages; but then the activation is over.
        if after_failure && self.ctx.is_live() {
            for marks in
                self.shelf.all(Kind::Unlisted, &[self.id]).await?.chunks(DELETES_PER_COMMIT)
            {
                let with_page =
                    |(mark, _): &(Bytes, _)| [self.marked_page(mark).key(), mark.clone()];
                self.delete(marks.iter().flat_map(with_page).collect()).await?;
            }
        }
        let (retired, live, flushed) = self.with(|core| {
            let (kept, unused) = mem::take(&mut core.kept)
                .into_iter()
                .partition(|(number, _)| core.pins.uses(*number));
            core.kept = kept;
            core.group.saves_state |= !unused.is_empty();
            core.retired.extend::<std::collections::BTreeMap<_, _>>(unused);
            (core.retired.clone(), core.live_checkpoints(), core.flush())
        });
        flushed.await?;
        for (number, checkpoint) in retired {
            let is_live = |page: &PageRef| {
                live.iter().any(|live| {
                    live.pages
                        .get(live.pages.route(&page.first))
                        .is_some_and(|held| held.id == page.id)
                })
            };
            let dead: Vec<_> =
                checkpoint.pages.iter().filter(|page| !is_live(page)).map(|page| page.id).collect();
            for pages in dead.chunks(DELETES_PER_COMMIT) {
                self.delete(pages.iter().map(|page| page.key()).collect()).await?;
                // A leaf that misses this is collected when it has been idle.
                pages.iter().for_each(|page| drop(self.ctx.grain::<Leaf>(page.0).retire()));
            }
            let parts = self.shelf.all(Kind::Checkpoint, &[number]).await?;
            self.delete(parts.into_iter().map(|(key, _)| key).collect()).await?;
            self.core.lock().retired.remove(&number);
        }
        while let Some(flushed) = self.with(|core| core.trim_now()) {
            flushed.await?;
        }
        Ok(())
    }

    fn marked_page(&self, mark: &[u8]) -> PageId {
        let [number] = shelf::numbers(mark);
        PageId::new(&self.shelf.tree, number)
    }

    async fn delete(&self, keys: Vec<Bytes>) -> Result<()> {
        let mut batch = self.shelf.store.batch();
        batch.writes.extend(keys.into_iter().map(|key| (key, None)));
        if !batch.writes.is_empty() {
            self.shelf.store.commit(batch).await?;
        }
        Ok(())
    }
}
