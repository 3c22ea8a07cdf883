//! Reading records back out of the log.

use std::{ops::Range, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use grainery::Promise;
use grainery_model::{Frame, Records, SiteId, Vector};
use tokio::time::{Instant, timeout_at};

use super::{LogBatch, LogQuery, engine::Engine, log::Segment};
use crate::{Result, TreeError, limits::MAX_REQUESTED_BYTES};

/// Well within a call's timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// Collects the records that a vector does not cover.
pub(super) struct Tail {
    pub frames: Vec<Frame>,
    pub through: Vector,
    pub fell_off: bool,
    only: Option<SiteId>,
    records_left: u64,
    bytes_left: usize,
}

impl Tail {
    pub fn new(after: Vector, only: Option<SiteId>, max_records: usize, max_bytes: usize) -> Self {
        let (records_left, bytes_left) =
            (max_records.max(1) as u64, max_bytes.min(MAX_REQUESTED_BYTES));
        Self { frames: Vec::new(), through: after, fell_off: false, only, records_left, bytes_left }
    }

    fn wants(&self, site: SiteId) -> bool {
        self.only.is_none_or(|only| only == site)
    }

    /// Whether it has all that it wants of the records that `vector` covers.
    fn has(&self, vector: &Vector) -> bool {
        vector
            .iter()
            .all(|(origin, seq)| !self.wants(origin.site) || seq <= self.through.get(origin))
    }

    /// Returns whether it took some and has room for more.
    fn take(&mut self, segment: &[Frame]) -> bool {
        let before = self.frames.len();
        for frame in segment {
            let Some(new) =
                self.wants(frame.origin.site).then(|| frame.after(&self.through)).flatten()
            else {
                continue;
            };
            let room = self.bytes_left.saturating_sub(Frame::overhead(new.seen.unshared()));
            let mut part = new.first(self.records_left, room);
            if part.count == 0 && self.frames.is_empty() {
                part = new.first(1, usize::MAX);
            }
            let is_whole = part.count == new.count;
            if part.count > 0 {
                self.through.raise(part.origin, part.last_seq());
                self.records_left -= part.count;
                self.bytes_left = self.bytes_left.saturating_sub(part.size());
                self.frames.push(part);
            }
            if !is_whole || self.records_left == 0 {
                return false;
            }
        }
        self.frames.len() > before
    }
}

impl Engine {
    /// Answers a query, once there are records or its wait is over.
    pub async fn serve(self: Arc<Self>, query: LogQuery, promise: Promise<LogBatch, TreeError>) {
        let deadline = Instant::now() + query.wait.min(LONGEST_WAIT);
        let only = (!query.relay).then(|| self.trees.site_id());
        let mut tail = Tail::new(query.after, only, query.max_records, query.max_bytes);
        while !promise.is_abandoned() {
            let committed = pin!(self.committed.notified());
            let named = self.core.lock().by_name().map(drop);
            if let Err(error) = async {
                named?;
                self.read(&mut tail).await
            }
            .await
            {
                return promise.resolve(Err(error.into()));
            }
            if tail.fell_off || !tail.frames.is_empty() || Instant::now() >= deadline {
                return promise.resolve(Ok(self.batch(tail)));
            }
            let _ = timeout_at(deadline, committed).await;
        }
    }

    fn batch(&self, Tail { frames, through, fell_off, .. }: Tail) -> LogBatch {
        let records = Records { mode: self.options.mode, frames };
        let count = records.count();
        let records = if count == 0 { Bytes::new() } else { records.encode() };
        let core = self.core.lock();
        let (vector, floor) = (core.durable.vector.clone(), core.log.floor.clone());
        LogBatch { records, count, through, vector, floor, fell_off }
    }

    /// Fills the tail with durable records.
    pub async fn read(&self, tail: &mut Tail) -> Result<()> {
        while let Some(positions) = self.read_held(tail) {
            let bases = self.core.lock().log.bases.clone();
            match self.shelf.log_rows(self.options.mode, &bases, positions.clone()).await {
                Ok(rows) => {
                    let frames: Arc<[Frame]> =
                        rows.into_iter().flat_map(|row| row.frames).collect();
                    self.core.lock().log.remember(positions.start, frames.clone());
                    if !tail.take(&frames) {
                        break;
                    }
                }
                Err(_) if self.core.lock().log.start.position >= positions.start => {}
                Err(error @ TreeError::Format(_)) => {
                    tracing::error!(%error, "the log is trimmed past this; peers will re-seed");
                    self.with(|core| core.condemned = core.condemned.max(positions.start));
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Takes what is in memory, and returns the rows that are needed next.
    fn read_held(&self, tail: &mut Tail) -> Option<Range<u64>> {
        let core = self.core.lock();
        if !tail.has(&core.log.floor) {
            tail.fell_off = tail.frames.is_empty();
            return None;
        }
        while !tail.has(&core.durable.vector) {
            match core.log.find(|vector| tail.has(vector)) {
                Segment::Stored(positions) => return Some(positions),
                Segment::Held(frames) if tail.take(frames) => {}
                Segment::Held(_) => break,
            }
        }
        None
    }
}
