//! Cutting a leased snapshot, and the log after it, into chunks.
//!
//! All that an export has to remember is in its cursor, so any node can take it up at any chunk.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, future::try_join_all, stream};
use grainery_model::{Chunk, Export, ExportId, Hlc, KeyRange, Page, Records, Trailer, Vector};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{
    LogQuery, Result, TreeError,
    limits::MAX_REQUESTED_BYTES,
    link::{Link, Retry},
    pages, shelf,
    snapshot::{Piece, Walk},
};

/// A chunk may carry this much tail however small it was asked to be, so as to keep up.
const TAIL_BYTES: usize = 4 << 20;
/// A chunk that took longer than this to make was waiting, and not computing.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
struct Cursor {
    /// Makes each cursor of an export differ.
    chunks: u64,
    prepares_left: u64,
    /// The stored key that the rows go on from, or `None` once all have been sent.
    rows_from: Option<Bytes>,
    /// The start cut and the tail so far.
    sent: Trailer,
    /// What the tail has to reach, fixed when the rows have been sent.
    end: Option<Vector>,
}

pub(crate) struct Exporter {
    export: Export,
    ranges: Vec<KeyRange>,
    walk: Walk,
    cursor: Cursor,
    /// The cursor as the receiver knows it, or `None` after the trailer.
    position: Option<Bytes>,
    chunk_bytes: usize,
    is_backup: bool,
    /// While the tree is being written, the rows take half the time and leave writers the rest.
    pause: Duration,
}

impl Exporter {
    pub async fn resume(
        link: Arc<Link>,
        id: ExportId,
        position: Bytes,
        chunk_bytes: usize,
    ) -> Result<Self> {
        let wal = &link.wal;
        let lease = Retry::Faults.run(|| async move { Ok(wal.lease(id).await?) }).await?;
        let export = lease.export;
        let cursor = match position.is_empty() {
            true => Cursor {
                chunks: 0,
                prepares_left: lease.prepares,
                rows_from: Some(Bytes::new()),
                sent: Trailer { vector: export.vector.clone(), hlc: export.hlc },
                end: None,
            },
            false => {
                shelf::decode_note(&position).map_err(|error| error.of("the cursor".into()))?
            }
        };
        let cursor = Cursor { prepares_left: cursor.prepares_left.min(lease.prepares), ..cursor };
        let mut exporter = Self {
            ranges: export.stored_ranges().into_iter().rev().collect(),
            export,
            walk: Walk::of(link, lease.snapshot, KeyRange::new([], [])),
            cursor,
            position: Some(position),
            chunk_bytes: chunk_bytes.min(MAX_REQUESTED_BYTES),
            is_backup: false,
            pause: Duration::ZERO,
        };
        exporter.walk.stride_by(exporter.chunk_bytes);
        exporter.enter_next_range();
        Ok(exporter)
    }

    /// A backup is the start cut's committed rows alone, and nobody resumes it.
    pub fn for_backup(mut self) -> Self {
        (self.is_backup, self.cursor.prepares_left) = (true, 0);
        self
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes>> + Send {
        stream::try_unfold(self, |mut exporter| async move {
            match exporter.next().await {
                Err(TreeError::SnapshotExpired) => Err(TreeError::ExportGone),
                chunk => Ok(chunk?.map(|chunk| (chunk.encode(), exporter))),
            }
        })
    }

    async fn next(&mut self) -> Result<Option<Chunk>> {
        let Some(cursor) = self.position.take() else { return Ok(None) };
        if !self.pause.is_zero() {
            sleep(self.pause).await;
        }
        let began = Instant::now();
        let Export { id, mode, as_of, .. } = self.export;
        let wal = &self.walk.link.wal.clone();
        let (left, chunk_bytes) = (self.cursor.prepares_left, self.chunk_bytes);
        // This also renews the lease, and notices if it is gone.
        let prepares = || async move { Ok(wal.leased_prepares(id, left, chunk_bytes).await?) };
        let prepared = Retry::Faults.run(prepares).await?;
        self.cursor.prepares_left = left.saturating_sub(prepared.len() as u64);

        let pages = if left == 0 { self.pages().await? } else { Vec::new() };
        let (next, tail, trailer) = (Bytes::new(), Vec::new(), None);
        let mut chunk = Chunk { export: id, mode, cursor, next, prepared, pages, tail, trailer };
        let is_whole = self.export.ranges.is_empty() && as_of == Hlc::ZERO;
        let caught_up = !is_whole || self.is_backup || self.add_tail(&mut chunk).await?;
        if left > 0 || as_of != Hlc::ZERO {
            chunk = chunk.restrict(mode, &self.export.ranges, as_of);
        }

        let has_company = !chunk.tail.is_empty() && self.cursor.rows_from.is_some();
        self.pause = if has_company { began.elapsed().min(LONGEST_PAUSE) } else { Duration::ZERO };
        self.cursor.chunks = self.cursor.chunks.wrapping_add(1);
        chunk.next = shelf::note(&self.cursor);
        if left == 0 && self.cursor.rows_from.is_none() && caught_up {
            chunk.trailer = Some(self.cursor.sent.clone());
        } else {
            self.position = Some(chunk.next.clone());
        }
        Ok(Some(chunk))
    }

    async fn pages(&mut self) -> Result<Vec<Page>> {
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while self.cursor.rows_from.is_some() && (pieces.is_empty() || bytes < self.chunk_bytes) {
            match self.walk.next().await? {
                Some(piece) => {
                    self.cursor.rows_from = piece.range.end.clone();
                    bytes += piece.bytes;
                    pieces.push(piece);
                }
                None => self.enter_next_range(),
            }
        }
        let pages = try_join_all(pieces.into_iter().map(|piece| self.pack(piece))).await?;
        Ok(pages.into_iter().flatten().collect())
    }

    /// A page that nothing has touched since it was written is sent as it is.
    async fn pack(&self, piece: Piece) -> Result<Vec<Page>> {
        let (page, options) = (self.walk.stored_page(&piece).await?, &self.walk.link.options);
        if piece.is_plain {
            return Ok(page.into_iter().collect());
        }
        let (rows, range) = piece.into_rows(options.mode, page);
        Ok(pages::pack(options.mode, rows, range.end.as_deref(), options.leaf_bytes))
    }

    fn enter_next_range(&mut self) {
        match (self.ranges.pop(), self.cursor.rows_from.clone()) {
            (Some(range), Some(start)) => {
                self.walk.seek(range.intersect(&KeyRange { start, end: None }))
            }
            _ => self.cursor.rows_from = None,
        }
    }

    /// Sends the log alongside the rows, so that the source need not keep it for the whole export.
    /// Returns whether there is no more to send.
    async fn add_tail(&mut self, chunk: &mut Chunk) -> Result<bool> {
        let (wal, cursor) = (&self.walk.link.wal, &mut self.cursor);
        let query = &LogQuery {
            after: cursor.sent.vector.clone(),
            relay: true,
            max_records: usize::MAX,
            max_bytes: TAIL_BYTES,
            wait: Duration::ZERO,
        };
        let batch =
            Retry::Faults.run(|| async move { Ok(wal.read_log(query.clone()).await?) }).await?;
        if batch.count > 0 {
            chunk.tail = Records::decode(&batch.records)?.frames;
        }
        let hlc = chunk.tail.iter().map(|frame| frame.last_hlc()).fold(cursor.sent.hlc, Hlc::max);
        cursor.sent = Trailer { vector: batch.through, hlc };
        if cursor.rows_from.is_none() {
            cursor.end.get_or_insert(batch.vector);
        }
        // The rows and the tail so far are a true state of the source even if the rest is trimmed.
        Ok(batch.count == 0
            || cursor.end.as_ref().is_some_and(|end| cursor.sent.vector.covers(end)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        if self.is_backup {
            let (wal, id) = (self.walk.link.wal.clone(), self.export.id);
            // If this fails, the lease lapses by itself.
            self.walk.link.client.spawn(async move { drop(wal.close_export(id).await) });
        }
    }
}
