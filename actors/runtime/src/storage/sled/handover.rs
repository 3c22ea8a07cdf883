//! The memory that callers share with the committer thread.

use std::{collections::VecDeque, sync::PoisonError};

#[cfg(all(test, grainery_loom))]
use loom::sync::{Condvar, Mutex, MutexGuard, RwLock};
#[cfg(not(all(test, grainery_loom)))]
use std::sync::{Condvar, Mutex, MutexGuard, RwLock};

use bytes::Bytes;

/// Jobs on their way to the committer, which takes them a group at a time.
pub(super) struct Queue<J> {
    state: Mutex<Waiting<J>>,
    arrived: Condvar,
}

struct Waiting<J> {
    jobs: VecDeque<(J, usize)>,
    asleep: bool,
    closed: bool,
}

impl<J> Queue<J> {
    pub fn new() -> Self {
        let state = Waiting { jobs: VecDeque::new(), asleep: false, closed: false };
        Self { state: Mutex::new(state), arrived: Condvar::new() }
    }

    /// Queues a job, or drops it if the queue is closed.
    pub fn push(&self, job: J, cost: usize) {
        let mut state = self.lock();
        if !state.closed {
            state.jobs.push_back((job, cost));
            self.wake(state);
        }
    }

    pub fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        self.wake(state);
    }

    /// Waits for the oldest job, and adds whichever others fit in `budget`, so that a small commit
    /// overtakes a backlog of large ones. `None` once the queue is closed and empty.
    pub fn take(&self, mut budget: usize) -> Option<Vec<J>> {
        let mut state = self.lock();
        while state.jobs.is_empty() && !state.closed {
            state.asleep = true;
            state = self.arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let mut group = vec![state.jobs.pop_front()?.0];
        for _ in 0..state.jobs.len() {
            let (job, cost) = state.jobs.pop_front()?;
            if cost <= budget {
                budget -= cost;
                group.push(job);
            } else {
                state.jobs.push_back((job, cost));
            }
        }
        Some(group)
    }

    fn wake(&self, mut state: MutexGuard<'_, Waiting<J>>) {
        let asleep = std::mem::take(&mut state.asleep);
        drop(state);
        if asleep {
            self.arrived.notify_one();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Waiting<J>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lets callers read the table on their own threads, except for rows that are not yet synced.
pub(super) struct Gate<T>(RwLock<View<T>>);

struct View<T> {
    table: Option<T>,
    unsynced: Vec<Bytes>,
}

impl<T> Gate<T> {
    pub fn new() -> Self {
        Self(RwLock::new(View { table: None, unsynced: Vec::new() }))
    }

    /// Runs `read` unless the first unsynced key at or after `from` is `wanted`. No write to the
    /// wanted rows begins until it returns.
    pub fn read<R>(
        &self,
        from: &[u8],
        wanted: impl FnOnce(&[u8]) -> bool,
        read: impl FnOnce(&T) -> R,
    ) -> Option<R> {
        let view = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let next = view.unsynced.get(view.unsynced.partition_point(|key| **key < *from));
        match next.is_some_and(|key| wanted(key)) {
            true => None,
            false => view.table.as_ref().map(read),
        }
    }

    /// Hides the sorted `keys` while `write` changes and syncs them. A failure leaves their state
    /// unknown, so it withdraws the table.
    pub fn write<E>(
        &self,
        keys: Vec<Bytes>,
        write: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.update(|view| view.unsynced = keys);
        write()
            .inspect(|()| self.update(|view| view.unsynced.clear()))
            .inspect_err(|_| self.set(None))
    }

    /// Shows readers a wholly synced table, or none.
    pub fn set(&self, table: Option<T>) {
        self.update(|view| *view = View { table, unsynced: Vec::new() });
    }

    fn update(&self, change: impl FnOnce(&mut View<T>)) {
        change(&mut self.0.write().unwrap_or_else(PoisonError::into_inner));
    }
}

#[cfg(all(test, grainery_loom))]
mod tests {
    use loom::{
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::SeqCst},
        },
        thread,
    };

    use super::*;

    fn drain(queue: &Queue<usize>) -> Vec<usize> {
        let mut taken: Vec<_> = std::iter::from_fn(|| queue.take(0)).flatten().collect();
        taken.sort();
        taken
    }

    #[test]
    fn loom_every_commit_wakes_the_committer() {
        loom::model(|| {
            let queue = Arc::new(Queue::new());
            for job in [1, 2] {
                let queue = queue.clone();
                thread::spawn(move || queue.push(job, 1));
            }
            let mut taken = Vec::new();
            while taken.len() < 2 {
                taken.extend(queue.take(1).unwrap());
            }
            taken.sort();
            assert_eq!(taken, [1, 2]);
        });
    }

    #[test]
    fn loom_closing_strands_no_commit() {
        loom::model(|| {
            let queue = Arc::new(Queue::new());
            queue.push(1, 1);
            let (late, closer) = (queue.clone(), queue.clone());
            let late = thread::spawn(move || late.push(2, 1));
            thread::spawn(move || closer.close());
            let taken = drain(&queue);
            late.join().unwrap();
            assert!(taken == [1] || taken == [1, 2]);
            assert!(queue.lock().jobs.is_empty());
        });
    }

    #[test]
    fn loom_readers_see_only_synced_rows() {
        for outcome in [Ok(()), Err(())] {
            loom::model(move || {
                let cached = Arc::new(AtomicUsize::new(0));
                let on_disk = Arc::new(AtomicUsize::new(0));
                let gate = Arc::new(Gate::new());
                gate.set(Some(cached.clone()));
                let (writer, disk) = (gate.clone(), on_disk.clone());
                thread::spawn(move || {
                    writer.write(vec!["row".into()], || {
                        cached.store(1, SeqCst);
                        outcome.inspect(|()| disk.store(1, SeqCst))
                    })
                });
                let seen = gate.read(b"row", |key| key == b"row", |row| row.load(SeqCst));
                assert!(seen.is_none_or(|seen| seen <= on_disk.load(SeqCst)));
            });
        }
    }
}
