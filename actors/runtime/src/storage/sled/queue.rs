//! Jobs on their way to a thread, which takes them a group at a time.

use std::{collections::VecDeque, sync::PoisonError};

#[cfg(all(test, grainery_loom))]
use loom::sync::{Condvar, Mutex, MutexGuard};
#[cfg(not(all(test, grainery_loom)))]
use std::sync::{Condvar, Mutex, MutexGuard};

pub(super) struct Queue<J> {
    state: Mutex<Waiting<J>>,
    arrived: Condvar,
}

struct Waiting<J> {
    jobs: VecDeque<(usize, J)>,
    asleep: bool,
    closed: bool,
}

impl<J> Queue<J> {
    pub fn new() -> Self {
        let state = Waiting { jobs: VecDeque::new(), asleep: false, closed: false };
        Self { state: Mutex::new(state), arrived: Condvar::new() }
    }

    /// Queues jobs, each with its cost, or drops them if the queue is closed.
    pub fn push(&self, jobs: impl IntoIterator<Item = (usize, J)>) {
        let mut state = self.lock();
        if !state.closed {
            state.jobs.extend(jobs);
            self.wake(state);
        }
    }

    pub fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        self.wake(state);
    }

    /// Closes it, and drops the jobs that are waiting.
    pub fn abandon(&self) {
        self.close();
        while self.take(usize::MAX).is_some() {}
    }

    /// Waits for the oldest job, and adds whichever others fit in `budget`, so that a small commit
    /// overtakes a backlog of large ones. `None` once the queue is closed and empty.
    pub fn take(&self, mut budget: usize) -> Option<Vec<J>> {
        let mut state = self.lock();
        while state.jobs.is_empty() && !state.closed {
            state.asleep = true;
            state = self.arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let mut group = vec![state.jobs.pop_front()?.1];
        for _ in 0..state.jobs.len() {
            let (cost, job) = state.jobs.pop_front()?;
            if cost <= budget {
                budget -= cost;
                group.push(job);
            } else {
                state.jobs.push_back((cost, job));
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

#[cfg(all(test, grainery_loom))]
mod tests {
    use loom::{sync::Arc, thread};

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
                thread::spawn(move || queue.push([(1, job)]));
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
            queue.push([(1, 1)]);
            let (late, closer) = (queue.clone(), queue.clone());
            let late = thread::spawn(move || late.push([(1, 2)]));
            thread::spawn(move || closer.close());
            let taken = drain(&queue);
            late.join().unwrap();
            assert!(taken == [1] || taken == [1, 2]);
            assert!(queue.lock().jobs.is_empty());
        });
    }
}
