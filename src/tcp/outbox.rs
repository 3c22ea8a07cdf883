//! The frames waiting for one connection.

use std::{mem, pin::pin};

use bytes::Bytes;
use grainery_runtime::transport::Congested;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A frame is refused once this much is waiting or being written.
const MAX_BYTES: usize = 64 << 20;

/// What a frame costs besides its bytes.
const FRAME_OVERHEAD: usize = 64;

#[derive(Default)]
pub(super) struct Outbox {
    state: Mutex<State>,
    filled: Notify,
    emptied: Notify,
}

#[derive(Default)]
struct State {
    frames: Vec<Bytes>,
    queued: usize,
    writing: usize,
}

impl Outbox {
    pub fn push(&self, frame: Bytes) -> Result<(), Congested> {
        let mut state = self.state.lock();
        if state.queued + state.writing >= MAX_BYTES {
            return Err(Congested);
        }
        state.queued += frame.len() + FRAME_OVERHEAD;
        state.frames.push(frame);
        let first = state.frames.len() == 1;
        drop(state);
        if first {
            self.filled.notify_one();
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().frames.is_empty()
    }

    pub async fn filled(&self) {
        while self.is_empty() {
            self.filled.notified().await;
        }
    }

    /// The waiting frames. They count against the limit until [`done`](Self::done).
    pub fn take(&self) -> Vec<Bytes> {
        let mut state = self.state.lock();
        state.writing = mem::take(&mut state.queued);
        mem::take(&mut state.frames)
    }

    pub fn done(&self) {
        self.state.lock().writing = 0;
        self.emptied.notify_waiters();
    }

    /// Takes the frames that will never be written.
    pub fn abandon(&self) -> Vec<Bytes> {
        let frames = self.take();
        self.done();
        frames
    }

    pub async fn emptied(&self) {
        loop {
            let emptied = pin!(self.emptied.notified());
            if matches!(*self.state.lock(), State { queued: 0, writing: 0, .. }) {
                return;
            }
            emptied.await;
        }
    }
}
