//! Who may use a grain next: a pure state machine, which its slot keeps under one lock.
//!
//! Whoever is given a [`Step`] or a [`Lent`] grain must report back, and then ask for the
//! [`next`](Turns::next) step. So there is always exactly one party that will serve the queue.

use std::{collections::VecDeque, mem};

use crate::{Access, DeactivationReason};

/// Past this many overlapping turns, reentrant calls queue like any other.
const MAX_SHARED_TURNS: u32 = 1024;

pub(crate) trait Queued {
    fn access(&self) -> Access;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Cold,
    Starting,
    Idle,
    Exclusive,
    /// `open` is false when only the running turn's own call chain may join.
    Shared {
        turns: u32,
        open: bool,
    },
    Stopping,
}

/// A grain, lent for one turn.
pub(crate) struct Lent<G> {
    pub grain: G,
    pub epoch: u64,
}

pub(crate) enum Step<J, G> {
    /// Find the grain's place, and activate it if that is here.
    Start {
        epoch: u64,
    },
    Run(J, Lent<G>),
    /// The grain is missing if it panicked.
    Stop {
        grain: Option<G>,
        reason: DeactivationReason,
        epoch: u64,
    },
}

#[repr(C)]
pub(crate) struct Turns<J, G> {
    pub queue: VecDeque<J>,
    grain: Option<G>,
    /// Counts spells of being busy, so that a call can tell whether its own chain holds the grain.
    epoch: u64,
    stage: Stage,
    closing: Option<DeactivationReason>,
    /// An activation serves at least one call, so that a grain that always leaves makes progress.
    fresh: bool,
}

impl<J: Queued, G: Clone> Turns<J, G> {
    pub fn new(epoch: u64) -> Self {
        let queue = VecDeque::new();
        Self { queue, grain: None, epoch, stage: Stage::Cold, closing: None, fresh: false }
    }

    /// Takes a turn now, if that overtakes nobody.
    #[inline]
    pub fn enter(&mut self, access: Access) -> Option<Lent<G>> {
        if self.closing.is_some() || !self.queue.is_empty() {
            return None;
        }
        self.lend(access)
    }

    /// Joins the running turn from within its call chain. Queueing instead would wait for ever.
    pub fn reenter(&mut self, access: Access) -> Option<Lent<G>> {
        match &mut self.stage {
            Stage::Shared { turns, .. } if access != Access::Exclusive => {
                let grain = self.grain.clone()?;
                *turns += 1;
                Some(Lent { grain, epoch: self.epoch })
            }
            _ => None,
        }
    }

    #[inline]
    fn lend(&mut self, access: Access) -> Option<Lent<G>> {
        let open = access == Access::Reentrant;
        let (grain, stage) = match (self.stage, access) {
            (Stage::Idle, Access::Exclusive) => (self.grain.take()?, Stage::Exclusive),
            (Stage::Idle, _) => (self.grain.clone()?, Stage::Shared { turns: 1, open }),
            (Stage::Shared { turns: ..MAX_SHARED_TURNS, open: true }, Access::Reentrant) => {
                return self.reenter(access);
            }
            _ => return None,
        };
        self.fresh = false;
        Some(Lent { grain, epoch: self.begin(stage) })
    }

    #[inline]
    fn begin(&mut self, stage: Stage) -> u64 {
        self.stage = stage;
        self.epoch += 1;
        self.epoch
    }

    /// Ends a turn. The grain is missing if the turn panicked, which must have closed it.
    #[inline]
    pub fn leave(&mut self, grain: Option<G>) {
        match &mut self.stage {
            Stage::Shared { turns: turns @ 2.., .. } => *turns -= 1,
            Stage::Shared { .. } => self.stage = Stage::Idle,
            _ => (self.stage, self.grain) = (Stage::Idle, grain),
        }
    }

    /// The next thing to do, if anything can be done now.
    #[inline]
    pub fn next(&mut self) -> Option<Step<J, G>> {
        if self.closing.is_none() && self.queue.is_empty() {
            return None;
        }
        self.next_of_many()
    }

    fn next_of_many(&mut self) -> Option<Step<J, G>> {
        if self.stage == Stage::Cold {
            return Some(Step::Start { epoch: self.begin(Stage::Starting) });
        }
        let owes_a_turn = self.fresh && !self.queue.is_empty() && !self.is_faulted();
        if let Some(reason) = self.closing.filter(|_| !owes_a_turn) {
            return (self.stage == Stage::Idle).then(|| {
                let epoch = self.begin(Stage::Stopping);
                Step::Stop { grain: self.grain.take(), reason, epoch }
            });
        }
        let lent = self.lend(self.queue.front()?.access())?;
        Some(Step::Run(self.queue.pop_front()?, lent))
    }

    /// Ends a [`Step::Start`] that activated the grain.
    pub fn started(&mut self, grain: G) {
        (self.stage, self.grain, self.fresh) = (Stage::Idle, Some(grain), true);
    }

    /// Ends a [`Step::Stop`], or a [`Step::Start`] that activated nothing.
    pub fn cool(&mut self) {
        (self.stage, self.closing, self.fresh) = (Stage::Cold, None, false);
    }

    /// Asks for the activation to end after its running turns. Returns whether there is one.
    pub fn close(&mut self, reason: DeactivationReason) -> bool {
        let warm = !self.is_cold();
        if warm && (self.closing.is_none() || reason == DeactivationReason::Faulted) {
            self.closing = Some(reason);
        }
        warm
    }

    /// Gives up everything, because the node has ended.
    pub fn abandon(&mut self) -> (VecDeque<J>, Option<G>) {
        // A grain that is lent out must not come to rest here, where nothing would drop it.
        self.close(DeactivationReason::Faulted);
        (mem::take(&mut self.queue), self.grain.take())
    }

    /// The current spell, while something holds the grain.
    pub fn busy_epoch(&self) -> Option<u64> {
        (!matches!(self.stage, Stage::Cold | Stage::Idle)).then_some(self.epoch)
    }

    pub fn is_cold(&self) -> bool {
        self.stage == Stage::Cold
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.stage, Stage::Cold | Stage::Starting)
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn is_faulted(&self) -> bool {
        self.closing == Some(DeactivationReason::Faulted)
    }

    /// Calls that are running or waiting.
    pub fn load(&self) -> usize {
        self.queue.len() + usize::from(self.busy_epoch().is_some())
    }
}
