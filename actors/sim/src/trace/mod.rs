//! What happened in a run, in order.

mod activity;
mod lines;
mod recorder;
mod timeline;

use std::{collections::VecDeque, fmt, time::Duration};

use grainery_runtime::observe::Event;

pub(crate) use self::recorder::Recorder;
use crate::{LinkError, SiloId, hosts::Names};

/// The record of a run. It keeps the last 200,000 entries, and a hash of them all.
#[derive(Clone)]
pub struct Trace {
    entries: VecDeque<Entry>,
    /// How many earlier entries are no longer kept.
    forgotten: u64,
    hash: u64,
    names: Names,
}

/// One thing that happened.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The time since the run began.
    pub at: Duration,
    /// Where it happened, if in one place.
    pub host: Option<SiloId>,
    /// What happened.
    pub what: What,
}

/// The kinds of [`Entry`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum What {
    /// The runtime reported this.
    Runtime(Event),
    /// The silo or client finished starting.
    Started,
    /// The silo was killed or has stopped. The text says which.
    Ended(&'static str),
    /// The test or its chaos injected a fault.
    Fault(String),
    /// A fault was ended.
    Mended(String),
    /// The network lost a message from here to this host.
    Lost(SiloId),
    /// A request to another cluster has ended.
    Linked {
        /// The silo that was asked.
        to: SiloId,
        /// The size of the request in bytes.
        sent: usize,
        /// The size of the reply in bytes.
        reply: Result<usize, LinkError>,
    },
    /// The test's own [`note`](crate::Sim::note).
    Note(String),
}

impl Trace {
    /// The entries that are kept, oldest first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    /// A hash of every entry with its time. Two runs of one seed have the same.
    pub fn hash(&self) -> u64 {
        self.hash
    }

    /// The last `count` entries, one to a line.
    pub fn tail(&self, count: usize) -> String {
        let skipped = self.entries.len().saturating_sub(count);
        self.lines().skip(skipped).map(|line| format!("{line}\n")).collect()
    }

    /// Describes the first entry in which two runs differ, if they do.
    pub fn first_difference(&self, other: &Self) -> Option<String> {
        if self.hash == other.hash {
            return None;
        }
        let first = self.forgotten.max(other.forgotten);
        let end = self.count().max(other.count());
        let Some(number) = (first..end).find(|&number| self.entry(number) != other.entry(number))
        else {
            return Some(format!("they differ before event {first}, the oldest that is kept"));
        };
        let show = |trace: &Self| {
            let line = trace.lines().nth((number - trace.forgotten) as usize);
            line.map_or_else(|| "(the run had ended)".to_owned(), |line| line.to_string())
        };
        let oldest = if number == first && first > 0 { ", the oldest that is kept," } else { "" };
        Some(format!(
            "event {number}{oldest} differs\n  first run:  {}\n  second run: {}",
            show(self),
            show(other)
        ))
    }

    fn count(&self) -> u64 {
        self.forgotten + self.entries.len() as u64
    }

    fn entry(&self, number: u64) -> Option<&Entry> {
        self.entries.get((number - self.forgotten) as usize)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trace({} events, hash {:016x})", self.count(), self.hash)
    }
}
