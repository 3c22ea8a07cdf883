//! The writes to a key that has had several, or a large one.

use grainery_model::{Mode, Op, Patch, Stamp};
use smallvec::SmallVec;

/// A key's patches, oldest first, each with the position of the log that it is complete at.
#[derive(Default)]
pub(super) struct History(SmallVec<[(u64, Patch); 1]>);

impl History {
    pub fn record(
        &mut self,
        mode: Mode,
        position: u64,
        (op, stamp): (Op, &Stamp<'_>),
        is_read_within: impl Fn(u64, u64) -> bool,
    ) {
        let is_open = self.0.last().is_some_and(|(at, _)| *at == position);
        let mut patch = is_open.then(|| self.0.pop()).flatten().unwrap_or_default().1;
        self.compact(mode, is_read_within);
        patch.record(mode, op, stamp);
        self.0.push((position, patch));
    }

    pub fn at(&self, mode: Mode, position: u64) -> Option<Patch> {
        if let [(at, only)] = &self.0[..] {
            return (*at <= position).then(|| only.clone());
        }
        let visible = self.0.iter().take_while(|(at, _)| *at <= position);
        visible.map(|(_, patch)| patch.clone()).reduce(|earlier, later| earlier.then(mode, later))
    }

    pub fn ends_after(&self, position: u64) -> bool {
        self.0.last().is_some_and(|(at, _)| *at > position)
    }

    pub fn after(&self, position: u64) -> Self {
        Self(self.0.iter().filter(|(at, _)| *at > position).cloned().collect())
    }

    fn compact(&mut self, mode: Mode, is_read_within: impl Fn(u64, u64) -> bool) {
        for later in (1..self.0.len()).rev() {
            if !is_read_within(self.0[later - 1].0, self.0[later].0) {
                let (position, patch) = self.0.remove(later);
                let earlier = &mut self.0[later - 1];
                *earlier = (position, std::mem::take(&mut earlier.1).then(mode, patch));
            }
        }
    }
}

impl From<(u64, Patch)> for History {
    fn from(only: (u64, Patch)) -> Self {
        Self([only].into())
    }
}
