//! Who has which actor, and when an actor is roused. Both are pure, and kept under a lock.

use std::{collections::BTreeMap, mem};

/// Which actors exist, and which of them are free. Only a free one is ever stopped, because
/// ractor drops whatever is in the mailbox of an actor that stops.
pub(crate) struct Pool<W> {
    all: BTreeMap<u64, W>,
    idle: Vec<(u64, W)>,
    max_idle: usize,
    next_id: u64,
    closed: bool,
}

impl<W: Clone> Pool<W> {
    pub fn new(max_idle: usize) -> Self {
        Self { all: BTreeMap::new(), idle: Vec::new(), max_idle, next_id: 0, closed: false }
    }

    pub fn lease(&mut self, spawn: impl FnOnce(u64) -> Option<W>) -> Option<W> {
        if self.closed {
            return None;
        } else if let Some((_, worker)) = self.idle.pop() {
            return Some(worker);
        }
        self.next_id += 1;
        let worker = spawn(self.next_id)?;
        self.all.insert(self.next_id, worker.clone());
        Some(worker)
    }

    /// Returns the actor if it is to be stopped.
    pub fn give_back(&mut self, id: u64, worker: W) -> Option<W> {
        if self.closed || self.idle.len() >= self.max_idle {
            return self.all.remove(&id);
        }
        self.idle.push((id, worker));
        None
    }

    pub fn retire_idle(&mut self) -> Vec<W> {
        self.idle.drain(..).filter_map(|(id, _)| self.all.remove(&id)).collect()
    }

    pub fn close(&mut self) -> Vec<W> {
        (self.closed, self.idle) = (true, Vec::new());
        mem::take(&mut self.all).into_values().collect()
    }
}

/// Work on its way to an actor. The wake-up can come before the work has been left here, and the
/// actor must be roused by whichever of the two comes last.
pub(crate) struct Handover<T> {
    work: Option<T>,
    woken: bool,
    closed: bool,
}

impl<T> Default for Handover<T> {
    fn default() -> Self {
        Self { work: None, woken: false, closed: false }
    }
}

impl<T> Handover<T> {
    pub fn reset(&mut self) {
        self.woken = false;
    }

    /// Returns whether to rouse the actor, or the work if the node has ended.
    pub fn leave(&mut self, work: T, is_ready: bool) -> Result<bool, T> {
        if self.closed {
            return Err(work);
        }
        self.work = Some(work);
        self.woken |= is_ready;
        Ok(self.woken)
    }

    /// Returns whether to rouse the actor.
    pub fn wake(&mut self) -> bool {
        !mem::replace(&mut self.woken, true) && self.work.is_some()
    }

    pub fn take(&mut self) -> Option<T> {
        self.work.take()
    }

    pub fn close(&mut self) -> Option<T> {
        self.closed = true;
        self.take()
    }
}
