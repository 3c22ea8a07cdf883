use std::collections::VecDeque;

use grainery_tree::model::Vector;

/// The batches in flight to one peer, and the cursor behind them.
///
/// Answers are taken in the order that the batches were sent. After a loss or a refusal the window
/// is *stopped*: it sends nothing, and the answers still to come move nothing. Once it is empty, a
/// heartbeat asks the peer what it has, and the window [resumes](Self::resume) from there.
#[derive(Clone, Debug)]
pub struct ShipWindow {
    cursor: Vector,
    sent: Vector,
    flights: VecDeque<Vector>,
    stopped: bool,
}

impl ShipWindow {
    /// A stopped window, at a stored cursor.
    pub fn new(cursor: Vector) -> Self {
        Self { sent: cursor.clone(), cursor, flights: VecDeque::new(), stopped: true }
    }

    /// What the peer has acknowledged.
    pub fn cursor(&self) -> &Vector {
        &self.cursor
    }

    /// What the peer will have if all goes well. The next batch starts after this.
    pub fn sent(&self) -> &Vector {
        &self.sent
    }

    /// How many batches await an answer.
    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// Whether it is waiting to be resumed.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Whether another batch may go, when at most `limit` may be in flight.
    pub fn has_room(&self, limit: usize) -> bool {
        !self.stopped && self.flights.len() < limit
    }

    /// A batch has left. `reach` holds the last sequence number of each origin in it.
    pub fn send(&mut self, reach: Vector) {
        self.sent.join(&reach);
        self.flights.push_back(reach);
    }

    /// Takes the answer to the oldest batch: the peer's vector, or `None` if the push failed.
    /// Returns whether the cursor passed the batch.
    pub fn answer(&mut self, peer: Option<&Vector>) -> bool {
        let reach = self.flights.pop_front();
        match (peer, reach) {
            (Some(peer), Some(reach)) if !self.stopped && peer.covers(&reach) => {
                self.cursor.join(peer);
                self.sent.join(peer);
            }
            _ => self.stopped = true,
        }
        !self.stopped
    }

    /// Stops the window although no push has failed.
    pub fn stop(&mut self) {
        self.stopped = true;
    }

    /// Starts again from the vector in a heartbeat's ack. That is the truth even if it is behind
    /// the cursor, as it is when the peer has lost its disk.
    pub fn resume(&mut self, peer: Vector) {
        debug_assert!(self.flights.is_empty(), "a heartbeat travels alone");
        *self = Self { stopped: false, ..Self::new(peer) };
    }
}
