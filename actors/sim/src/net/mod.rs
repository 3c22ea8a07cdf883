//! The simulated network: one queue of messages, ordered by the time at which they arrive.

mod links;
mod route;
mod transport;

use std::{
    collections::BTreeMap, future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration,
};

use futures::task::AtomicWaker;
use grainery_runtime::transport::Congested;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use self::route::Rules;
pub(crate) use self::{
    links::Handler,
    route::Effect,
    transport::{Lan, Socket},
};
pub use self::{
    links::{LinkError, Links},
    route::Route,
};
use crate::{Dice, SiloId, What, trace::Recorder};

/// The most messages that can be on their way or held.
const CAPACITY: usize = 1 << 20;

/// The extra time in milliseconds that a repeated or reordered message can take.
const DETOUR: std::ops::Range<u64> = 1..50;

pub(crate) struct Network {
    recorder: Arc<Recorder>,
    state: Mutex<State>,
    pump: AtomicWaker,
}

/// When a message arrives, and its place among those that arrive at once.
type Slot = (Instant, u64);

struct State {
    dice: Dice,
    rules: Rules,
    sent: u64,
    flying: BTreeMap<Slot, Message>,
    held: BTreeMap<Slot, Message>,
    /// The latest arrival from one host at another, which the next message must not overtake.
    latest: BTreeMap<(SiloId, SiloId), Instant>,
    closed: bool,
}

struct Message {
    from: SiloId,
    to: SiloId,
    arrive: Box<dyn FnOnce() + Send>,
}

impl Network {
    pub(crate) fn start(recorder: Arc<Recorder>, dice: Dice) -> Arc<Self> {
        let state = State {
            dice,
            rules: Rules::default(),
            sent: 0,
            flying: BTreeMap::new(),
            held: BTreeMap::new(),
            latest: BTreeMap::new(),
            closed: false,
        };
        let network = Arc::new(Self { recorder, state: state.into(), pump: AtomicWaker::new() });
        tokio::spawn(network.clone().deliver_forever());
        network
    }

    /// Runs `arrive` when the message reaches `to`: once, never or twice, as the faults have it.
    fn send(
        &self,
        from: SiloId,
        to: SiloId,
        arrive: impl FnOnce() + Clone + Send + 'static,
    ) -> Result<(), Congested> {
        self.carry(Message { from, to, arrive: Box::new(arrive.clone()) }, || {
            Some(Box::new(arrive))
        })
    }

    /// Sends news of a connection, which the network can lose but never repeats.
    fn signal(&self, from: SiloId, to: SiloId, arrive: impl FnOnce() + Send + 'static) {
        let _lost_if_congested =
            self.carry(Message { from, to, arrive: Box::new(arrive) }, || None);
    }

    fn carry(
        &self,
        message: Message,
        copy: impl FnOnce() -> Option<Box<dyn FnOnce() + Send>>,
    ) -> Result<(), Congested> {
        let Message { from, to, .. } = message;
        let mut state = self.state.lock();
        if state.closed || state.flying.len() + state.held.len() >= CAPACITY {
            return Err(Congested);
        }
        let path = state.rules.path(from, to);
        if path.cut || state.dice.chance(path.lose) {
            drop(state);
            self.recorder.record(from, What::Lost(to));
            return Ok(());
        }
        let mut arrival = Instant::now() + path.latency(&mut state.dice);
        if state.dice.chance(path.reorder) {
            arrival += state.dice.millis(DETOUR);
        } else {
            let latest = state.latest.entry((from, to)).or_insert(arrival);
            arrival = arrival.max(*latest);
            *latest = arrival;
        }
        let soonest = state.flying.first_key_value().is_none_or(|((next, _), _)| arrival < *next);
        state.launch(arrival, message);
        if state.dice.chance(path.duplicate)
            && let Some(arrive) = copy()
        {
            let later = arrival + state.dice.millis(DETOUR);
            state.launch(later, Message { from, to, arrive });
        }
        drop(state);
        if soonest {
            self.pump.wake();
        }
        Ok(())
    }

    async fn deliver_forever(self: Arc<Self>) {
        let mut timer = pin!(sleep_until(Instant::now()));
        poll_fn(|cx| {
            self.pump.register(cx.waker());
            while let Some(next) = self.deliver_due() {
                timer.as_mut().reset(next);
                if timer.as_mut().poll(cx).is_pending() {
                    break;
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Delivers what has arrived, and says when the next message will.
    fn deliver_due(&self) -> Option<Instant> {
        let now = Instant::now();
        loop {
            let mut state = self.state.lock();
            let next = state.flying.first_entry()?;
            if next.key().0 > now {
                return Some(next.key().0);
            }
            let (slot, message) = next.remove_entry();
            let path = state.rules.path(message.from, message.to);
            if path.held && !path.cut {
                state.held.insert(slot, message);
                continue;
            }
            drop(state);
            match path.cut {
                true => self.recorder.record(message.from, What::Lost(message.to)),
                false => (message.arrive)(),
            }
        }
    }

    /// Changes the rules. Held messages keep their slots, so those now free arrive in order.
    fn amend<T>(&self, change: impl FnOnce(&mut Rules) -> T) -> T {
        let state = &mut *self.state.lock();
        state.flying.append(&mut state.held);
        self.pump.wake();
        change(&mut state.rules)
    }

    pub(crate) fn heal(&self) {
        if self.amend(Rules::end_faults) {
            self.recorder.record(None, What::Mended("the network heals".to_owned()));
        }
    }

    pub(crate) fn is_carrying(&self) -> bool {
        !self.state.lock().flying.is_empty()
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.state.lock().held.is_empty()
    }

    /// Drops every message, since they keep their clusters alive.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        let messages = (std::mem::take(&mut state.flying), std::mem::take(&mut state.held));
        drop(state);
        drop(messages);
    }
}

impl State {
    fn launch(&mut self, arrival: Instant, message: Message) {
        self.sent += 1;
        self.flying.insert((arrival, self.sent), message);
    }
}

/// How the network now treats messages from one host to another.
#[derive(Clone, Copy, Default)]
struct Path {
    round_trip: Duration,
    delay: Duration,
    cut: bool,
    held: bool,
    lose: f64,
    duplicate: f64,
    reorder: f64,
}

impl Path {
    /// Half the round trip, give or take a millisecond, so that seeds differ in their order.
    fn latency(&self, dice: &mut Dice) -> Duration {
        let least = (self.round_trip / 2).saturating_sub(Duration::from_millis(1));
        least + dice.millis(0..3) + self.delay
    }
}
