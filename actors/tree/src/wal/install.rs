//! Taking in a staged export, as a handoff, a repair or a restore.
//!
//! Each is a checkpoint whose pages come from both the tree and the staging area. Until its one
//! commit the tree is as it was, so there is no half-merged state to recover from.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use grainery_model::{Export, ExportId, KeyRange, Ledger, Millis, Mode, Row, Tally, Version};

use super::{
    engine::Engine,
    fold::Cut,
    stored::Checkpoint,
    view::View,
    zip::{Builder, Side, pairs, zip},
};
use crate::{
    Change, Result, TreeError,
    pages::{self, PageRef},
    staging::{Phase, Slot},
};

impl Engine {
    pub async fn install(&self, slot: Slot, id: ExportId) -> Result<()> {
        let (shelf, mode) = (&self.shelf, self.options.mode);
        let staging = shelf.staging(slot).await?.filter(|(staging, _)| staging.is_of(id));
        let (mut staging, tag) = staging.ok_or(TreeError::ExportGone)?;
        if staging.phase != Phase::Filling {
            return Ok(());
        } else if !staging.staged.complete {
            return Err(TreeError::Incomplete);
        }
        let (listing, listing_keys) = shelf.staged_listing(slot, &staging).await?;
        let export = &staging.staged.export;
        let mut ledger =
            Ledger { vector: export.vector.clone(), hlc: export.hlc, ..Ledger::default() };
        listing.prepared.into_iter().for_each(|prepared| ledger.hold(prepared));
        let staged =
            Arc::new(Checkpoint { ledger, pages: listing.pages.into(), ..Checkpoint::default() });
        let is_repair = slot == Slot::Export && !export.ranges.is_empty();

        let flushed = self.with(|core| {
            if is_repair && !core.ledger.vector.covers(&export.vector) {
                return Err(TreeError::Busy);
            }
            core.installing = Some(slot);
            core.guard_origin(export.vector.get(core.origin));
            Ok(core.flush())
        });
        flushed?.await?;
        let (cut, theirs) = (self.with(|core| core.cut()), View::bare(staged.clone(), mode));
        let merged = match slot {
            Slot::Restore => self.restore(&cut, &theirs).await,
            Slot::Export if is_repair => self.repair(&cut, &staged, export).await,
            Slot::Export => self.hand_off(&cut, &theirs).await,
        };
        if shelf.staging(slot).await?.is_none_or(|(_, now)| now != tag) {
            return Err(TreeError::ExportGone);
        }
        let (pages, brought) = merged?;

        let mut batch = shelf.store.batch();
        let adopted: BTreeSet<_> = pages.iter().map(|page| page.id).collect();
        let spare =
            staged.pages.iter().filter(|page| !adopted.contains(&page.id)).cloned().collect();
        shelf.relist(&mut batch, slot, listing_keys, spare);
        staging.phase = Phase::Installed;
        shelf.put_staging(&mut batch, slot, &staging, Some(tag));
        let before = cut.view.clone();
        let after = View::bare(self.switch(cut, pages, Vec::new(), brought, batch).await?, mode);
        if !self.trees.observers().is_empty()
            && let Err(error) = self.report_difference(&before, &after).await
        {
            tracing::warn!(tree = shelf.tree, %error, "observers have missed some changes");
        }
        Ok(())
    }

    /// Replays what the source had not seen onto its rows, which costs only the pages that this
    /// touches. If the log cannot supply that, both trees are read and merged.
    async fn hand_off(&self, cut: &Cut, staged: &View) -> Result<(Vec<PageRef>, Option<Ledger>)> {
        let (pages, ledger) = (&staged.checkpoint, &staged.checkpoint.ledger);
        let pages = match self.replay_between(ledger, &cut.ledger).await? {
            Some(changes) => {
                self.rebuild(&View::new(pages.clone(), changes, 0), KeyRange::all()).await?
            }
            None => self.merge(cut, staged).await?,
        };
        Ok((pages, Some(ledger.clone())))
    }

    async fn merge(&self, cut: &Cut, staged: &View) -> Result<Vec<PageRef>> {
        let (my_vector, ledger) = (&cut.ledger.vector, &staged.checkpoint.ledger);
        let (mut mine, mut theirs) =
            (Side::new(&self.shelf, &cut.view), Side::new(&self.shelf, staged));
        let (mut builder, are_strangers) =
            (Builder::new(self), my_vector.meet(&ledger.vector).is_empty());
        let mut pairs = pairs(&self.shelf, &cut.view, staged);
        while let Some((my_piece, their_piece)) = pairs.try_next().await? {
            let range = my_piece.range.clone();
            let stands_alone =
                their_piece.is_plain && my_piece.bytes == 0 && range == their_piece.range;
            let whole_page = staged.page(&range.start).filter(|_| stands_alone);
            let mut their_rows = Vec::new();
            if whole_page.is_none() || !are_strangers {
                their_rows = theirs.rows(their_piece, &range).await?;
            }
            // A version that this site has heard of, and lacks, was removed here.
            let mut versions = their_rows.iter().flat_map(|(_, row)| row.versions());
            if let Some(page) = whole_page.filter(|_| !versions.any(|v| v.is_covered_by(my_vector)))
            {
                builder.adopt(page.clone()).await?;
                continue;
            }
            for (key, my_row, their_row) in zip(mine.rows(my_piece, &range).await?, their_rows) {
                builder.packer.push(&key, &my_row.merge(my_vector, their_row, &ledger.vector));
            }
            builder.spill().await?;
        }
        builder.finish().await
    }

    /// Within the ranges, the export's rows and this site's log since their cut are the truth.
    async fn repair(
        &self,
        cut: &Cut,
        staged: &Arc<Checkpoint>,
        export: &Export,
    ) -> Result<(Vec<PageRef>, Option<Ledger>)> {
        let replay = self.replay_between(&staged.ledger, &cut.ledger).await?;
        let truth = View::new(staged.clone(), replay.ok_or(TreeError::ExportGone)?, 0);
        let (mut pages, mut rest) = (Vec::new(), Some(KeyRange::all()));
        for range in export.stored_ranges() {
            let Some(KeyRange { start, .. }) = rest else { break };
            pages.extend(
                self.fold(&cut.view, KeyRange { start, end: Some(range.start.clone()) }).await?,
            );
            rest = KeyRange::all().after(&range);
            pages.extend(self.rebuild(&truth, range).await?);
        }
        if let Some(rest) = rest {
            pages.extend(self.fold(&cut.view, rest).await?);
        }
        Ok((pages, None))
    }

    /// The pages that hold a range of staged rows and the changes to them.
    async fn rebuild(&self, view: &View, range: KeyRange) -> Result<Vec<PageRef>> {
        let (mut side, mut builder) = (Side::new(&self.shelf, view), Builder::new(self));
        let (mode, leaf_bytes) = (self.options.mode, self.options.leaf_bytes);
        let mut pieces = view.pieces(&self.shelf, range, leaf_bytes).boxed();
        while let Some(piece) = pieces.try_next().await? {
            if let Some(page) = view.page(&piece.range.start).filter(|_| piece.is_plain) {
                builder.adopt(page.clone()).await?;
            } else {
                let (rows, range) = side.read(piece).await?;
                builder.add(pages::pack(mode, rows, range.end.as_deref(), leaf_bytes)).await?;
            }
        }
        builder.finish().await
    }

    /// The backup's live rows become one write by a new origin, which has seen all that is here.
    async fn restore(&self, cut: &Cut, staged: &View) -> Result<(Vec<PageRef>, Option<Ledger>)> {
        let (origin, now) = self.with(|core| (core.fresh_origin(), core.now()));
        let (mode, hlc) = (self.options.mode, cut.ledger.hlc.next(now));
        let version = |expires, value| Version { origin, seq: 1, hlc, expires, value };
        // Other sites go on adding to their totals, so counters are cleared rather than dropped.
        let empty = View::bare(Arc::default(), mode);
        let held = if mode == Mode::PnCounter { &cut.view } else { &empty };
        let (mut mine, mut theirs) = (Side::new(&self.shelf, held), Side::new(&self.shelf, staged));
        let mut builder = Builder::new(self);
        let mut pairs = pairs(&self.shelf, held, staged);
        while let Some((my_piece, their_piece)) = pairs.try_next().await? {
            let range = my_piece.range.clone();
            let my_rows = match mine.rows(my_piece, &range).await {
                Err(TreeError::Format(_)) => Vec::new(),
                rows => rows?,
            };
            for (key, mut row, saved) in zip(my_rows, theirs.rows(their_piece, &range).await?) {
                let (amount, live) = (saved.counter(now), saved.into_live(|| now));
                if mode == Mode::PnCounter && (amount.is_some() || !row.is_empty()) {
                    let tally =
                        Tally::clearing(&row).plus(&amount.map(Tally::of).unwrap_or_default());
                    row.insert(version(
                        live.map_or(Millis::NEVER, |live| live.expires),
                        Some(tally.encode()),
                    ));
                } else if let Some(live) = live.filter(|_| mode != Mode::PnCounter) {
                    row.insert(version(live.expires, live.value));
                }
                builder.packer.push(&key, &row);
            }
            builder.spill().await?;
        }
        let vector = [(origin, 1)].into_iter().collect();
        Ok((builder.finish().await?, Some(Ledger { vector, hlc, ..Ledger::default() })))
    }

    async fn report_difference(&self, before: &View, after: &View) -> Result<()> {
        let (mut old, mut new) = (Side::new(&self.shelf, before), Side::new(&self.shelf, after));
        let (mode, now) = (self.options.mode, self.ctx.now().into());
        let mut pairs = pairs(&self.shelf, before, after);
        while let Some((old_piece, new_piece)) = pairs.try_next().await? {
            if old_piece.is_plain && old_piece.page == new_piece.page {
                continue;
            }
            let range = old_piece.range.clone();
            let old_rows = match old.rows(old_piece, &range).await {
                Err(TreeError::Format(_)) => Vec::new(),
                rows => rows?,
            };
            let rows = zip(old_rows, new.rows(new_piece, &range).await?);
            let changes = rows.filter_map(|(key, old, new): (_, Row, Row)| {
                Change::between(mode, &key, old, new, now)
            });
            self.report(&changes.collect::<Vec<_>>());
        }
        Ok(())
    }
}
