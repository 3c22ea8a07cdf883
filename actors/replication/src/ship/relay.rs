//! When to send a peer other sites' records.

use std::time::Duration;

use grainery_tree::model::{Origin, SiteId, Vector};
use tokio::time::Instant;

/// Each site ships its own records. It relays others' while the peer has stopped getting them from
/// their authors, or needs them before it can take this site's.
#[derive(Debug)]
pub(super) struct Relay {
    own: SiteId,
    patience: Duration,
    state: State,
}

#[derive(Debug)]
enum State {
    /// The peer has all the other sites' records that this site has.
    Quiet,
    /// It lacked some: these are its marks for their origins.
    Watching { marks: Vec<(Origin, u64)>, until: Instant },
    /// Relaying goes on until the peer has `goal`, and at least until `until`.
    Relaying { goal: Vector, until: Instant },
}

impl Relay {
    pub(super) fn new(own: SiteId, patience: Duration) -> Self {
        Self { own, patience, state: State::Quiet }
    }

    pub(super) fn is_on(&self) -> bool {
        matches!(self.state, State::Relaying { .. })
    }

    /// When the peer should next be asked what it has, while it is being watched.
    pub(super) fn check_at(&self) -> Option<Instant> {
        match self.state {
            State::Watching { until, .. } => Some(until),
            State::Quiet | State::Relaying { .. } => None,
        }
    }

    /// The part of `local` that this site should get to the peer.
    pub(super) fn offered(&self, local: &Vector) -> Vector {
        if self.is_on() { local.clone() } else { local.only(self.own) }
    }

    /// Begins to watch if this site has gained records that the peer is not known to have.
    pub(super) fn notice(&mut self, local: &Vector, peer: &Vector, now: Instant) {
        if let State::Quiet = self.state {
            let lacks = |&(origin, seq): &(_, u64)| peer.get(origin) < seq;
            let marks: Vec<_> = local
                .iter()
                .filter(|(origin, _)| origin.site != self.own)
                .filter(lacks)
                .map(|(origin, _)| (origin, peer.get(origin)))
                .collect();
            if !marks.is_empty() {
                self.state = State::Watching { marks, until: now + self.patience };
            }
        }
    }

    /// The peer has just said what it has.
    pub(super) fn heard(&mut self, local: &Vector, peer: &Vector, now: Instant) {
        match &self.state {
            State::Watching { marks, until } if now >= *until => {
                match marks.iter().any(|&(origin, mark)| peer.get(origin) <= mark) {
                    true => self.start(local, now),
                    false => self.state = State::Quiet,
                }
            }
            State::Relaying { goal, until } if now >= *until && peer.covers(goal) => {
                self.state = State::Quiet;
            }
            _ => {}
        }
        self.notice(local, peer, now);
    }

    pub(super) fn start(&mut self, local: &Vector, now: Instant) {
        self.state = State::Relaying { goal: local.clone(), until: now + self.patience };
    }
}
