//! Ordered scans.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::SystemTime,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use grainery_model::{KeyRange, Millis, Mode, Row, Rows, split_member_key};

use crate::{Result, link::Link, snapshot::Walk};

/// Past this much, a scan reads storage rather than push the hot leaves out of memory.
const CACHED_BYTES: usize = 16 << 20;

/// A key and what it holds. A set gives one entry for each member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The key.
    pub key: Bytes,
    /// What it holds.
    pub value: Value,
    /// When that expires.
    pub expires_at: Option<SystemTime>,
}

/// What a key holds, by its tree's mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A value of a last-writer-wins tree.
    Bytes(Bytes),
    /// A counter's value.
    Counter(i64),
    /// One member of a set.
    Member(Bytes),
}

impl Value {
    /// The value or member, unless this is a counter.
    pub fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Bytes(bytes) | Self::Member(bytes) => Some(bytes),
            Self::Counter(_) => None,
        }
    }
}

impl Entry {
    #[inline]
    fn of(mode: Mode, key: Bytes, row: Row, now: Millis) -> Option<Self> {
        let counter = if mode == Mode::PnCounter { row.counter(now)? } else { 0 };
        let winner = row.into_live(|| now)?;
        let (key, value) = match mode {
            Mode::Lww => (key, Value::Bytes(winner.value?)),
            Mode::PnCounter => (key, Value::Counter(counter)),
            Mode::OrSet => {
                let (set, member) = split_member_key(&key);
                (set, Value::Member(member))
            }
        };
        Some(Self { key, value, expires_at: winner.expires.time() })
    }
}

/// The entries of a range in key order, as they were when the stream was first polled. It ends
/// after an error.
#[must_use = "a stream does nothing until it is polled"]
pub struct Scan {
    mode: Mode,
    leaves: BoxStream<'static, Result<Span>>,
    current: Option<Span>,
}

struct Span {
    rows: Rows,
    /// Where the rows must be cut off, if the page goes on beyond the piece.
    end: Option<Bytes>,
    now: Millis,
}

impl Scan {
    pub(crate) fn new(link: Arc<Link>, range: &KeyRange) -> Self {
        let (mode, range) = (link.mode(), link.mode().stored_range(range));
        let open = async move {
            let (walk, _) = Walk::open(&link, range).await?;
            Ok(futures::stream::try_unfold(Progress { walk, now: link.now(), bytes: 0 }, next_span))
        };
        Self {
            mode,
            leaves: futures::TryFutureExt::try_flatten_stream(open).fuse().boxed(),
            current: None,
        }
    }
}

struct Progress {
    walk: Walk,
    now: Millis,
    bytes: usize,
}

async fn next_span(
    Progress { mut walk, now, bytes }: Progress,
) -> Result<Option<(Span, Progress)>> {
    let Some(piece) = walk.next().await? else { return Ok(None) };
    let page = match bytes < CACHED_BYTES {
        true => walk.cached_page(&piece).await?,
        false => walk.stored_page(&piece).await?,
    };
    let (is_plain, bytes) = (piece.is_plain, bytes + piece.bytes);
    let (rows, range) = piece.into_rows(walk.link.mode(), page);
    Ok(Some((
        Span { rows, end: range.end.filter(|_| !is_plain), now },
        Progress { walk, now, bytes },
    )))
}

impl Stream for Scan {
    type Item = Result<Entry>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Entry>>> {
        let scan = self.get_mut();
        loop {
            while let Some(span) = &mut scan.current
                && let Some((key, row)) = span.rows.next()
                && span.end.as_ref().is_none_or(|end| key < *end)
            {
                if let Some(entry) = Entry::of(scan.mode, key, row, span.now) {
                    return Poll::Ready(Some(Ok(entry)));
                }
            }
            scan.current = None;
            match ready!(scan.leaves.poll_next_unpin(cx)) {
                Some(Ok(span)) => scan.current = Some(span),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        }
    }
}
