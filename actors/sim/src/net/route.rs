//! Network faults, and the hosts between which they apply.

use std::{fmt, sync::Arc, time::Duration};

use super::{Network, Path};
use crate::{Hosts, SiloId, What};

const ROUND_TRIP_WITHIN_CLUSTER: Duration = Duration::from_millis(2);
pub(super) const ROUND_TRIP_BETWEEN_CLUSTERS: Duration = Duration::from_millis(10);

/// The way from some hosts to others, within a cluster or between clusters.
///
/// Get one from [`Sim::between`](crate::Sim::between) or [`Sim::one_way`](crate::Sim::one_way).
/// A fault lasts until it is healed, and a later setting overrides an earlier one of its kind.
#[derive(Clone)]
#[must_use = "a route does nothing until it is given a fault"]
pub struct Route {
    network: Arc<Network>,
    ends: Ends,
}

#[derive(Clone, PartialEq)]
struct Ends {
    from: Hosts,
    to: Hosts,
    both_ways: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Effect {
    Partition,
    Hold,
    Delay(Duration),
    Lose(f64),
    Duplicate(f64),
    Reorder(f64),
    Release,
    Heal,
    RoundTrip(Duration),
}

impl Route {
    pub(crate) fn new(network: Arc<Network>, from: Hosts, to: Hosts, both_ways: bool) -> Self {
        Self { network, ends: Ends { from, to, both_ways } }
    }

    /// Silently loses every message, including those already on their way.
    pub fn partition(&self) -> &Self {
        self.with(Effect::Partition)
    }

    /// Keeps every message back until [`release`](Self::release) or healing.
    pub fn hold(&self) -> &Self {
        self.with(Effect::Hold)
    }

    /// Delivers the held messages, in order, and stops holding.
    pub fn release(&self) -> &Self {
        self.with(Effect::Release)
    }

    /// Makes every message take this much longer.
    pub fn delay(&self, by: Duration) -> &Self {
        self.with(Effect::Delay(by))
    }

    /// Loses each message with this probability.
    pub fn lose(&self, probability: f64) -> &Self {
        self.with(Effect::Lose(probability))
    }

    /// Delivers each message a second time with this probability.
    pub fn duplicate(&self, probability: f64) -> &Self {
        self.with(Effect::Duplicate(probability))
    }

    /// With this probability, lets later messages overtake a message for up to 50 ms.
    pub fn reorder(&self, probability: f64) -> &Self {
        self.with(Effect::Reorder(probability))
    }

    /// Ends every fault on this route.
    pub fn heal(&self) -> &Self {
        self.with(Effect::Heal)
    }

    /// Sets the usual round trip, which healing leaves alone. Without this it is 2 ms within a
    /// cluster and 10 ms between clusters. Each way varies by a millisecond.
    pub fn round_trip(&self, time: Duration) -> &Self {
        self.with(Effect::RoundTrip(time))
    }

    fn with(&self, effect: Effect) -> &Self {
        self.begin(effect);
        self
    }

    /// Injects a fault, and ends only that fault once `length` has passed.
    pub(crate) async fn suffer(&self, effect: Effect, length: Duration) {
        let id = self.begin(effect);
        tokio::time::sleep(length).await;
        self.network.amend(|rules| rules.list.retain(|rule| rule.id != id));
        self.network.recorder.record(None, What::Mended(format!("end of {effect} {self}")));
    }

    fn begin(&self, effect: Effect) -> u64 {
        let what = match effect {
            Effect::Release | Effect::Heal => What::Mended,
            Effect::RoundTrip(_) => What::Note,
            _ => What::Fault,
        };
        self.network.recorder.record(None, what(format!("{effect} {self}")));
        self.network.amend(|rules| rules.add(self.ends.clone(), effect))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.network.recorder.names();
        let (from, to) = (names.hosts(&self.ends.from), names.hosts(&self.ends.to));
        match self.ends.both_ways {
            true => write!(f, "between {from} and {to}"),
            false => write!(f, "from {from} to {to}"),
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Partition => f.write_str("partition"),
            Self::Hold => f.write_str("hold on messages"),
            Self::Delay(by) => write!(f, "delay of {by:?}"),
            Self::Lose(chance) => write!(f, "{:.0}% loss", chance * 100.0),
            Self::Duplicate(chance) => write!(f, "{:.0}% duplication", chance * 100.0),
            Self::Reorder(chance) => write!(f, "{:.0}% reordering", chance * 100.0),
            Self::Release => f.write_str("release of messages"),
            Self::Heal => f.write_str("healing"),
            Self::RoundTrip(time) => write!(f, "round trip of {time:?}"),
        }
    }
}

/// The effects in force, oldest first.
#[derive(Default)]
pub(super) struct Rules {
    list: Vec<Rule>,
    added: u64,
}

struct Rule {
    id: u64,
    ends: Ends,
    effect: Effect,
}

impl Rules {
    fn add(&mut self, ends: Ends, effect: Effect) -> u64 {
        if matches!(effect, Effect::Heal) {
            self.list.retain(|rule| rule.ends != ends || rule.is_setting());
        }
        self.added += 1;
        self.list.push(Rule { id: self.added, ends, effect });
        self.added
    }

    /// Says whether there were any.
    pub(super) fn end_faults(&mut self) -> bool {
        let before = self.list.len();
        self.list.retain(Rule::is_setting);
        self.list.len() < before
    }

    pub(super) fn path(&self, from: SiloId, to: SiloId) -> Path {
        let round_trip = match from.cluster == to.cluster {
            true => ROUND_TRIP_WITHIN_CLUSTER,
            false => ROUND_TRIP_BETWEEN_CLUSTERS,
        };
        let mut path = Path { round_trip, ..Path::default() };
        for rule in self.list.iter().filter(|rule| rule.ends.cover(from, to)) {
            match rule.effect {
                Effect::Partition => path.cut = true,
                Effect::Hold => path.held = true,
                Effect::Release => path.held = false,
                Effect::Delay(by) => path.delay = by,
                Effect::Lose(chance) => path.lose = chance,
                Effect::Duplicate(chance) => path.duplicate = chance,
                Effect::Reorder(chance) => path.reorder = chance,
                Effect::Heal => path = Path { round_trip: path.round_trip, ..Path::default() },
                Effect::RoundTrip(time) => path.round_trip = time,
            }
        }
        path
    }
}

impl Rule {
    fn is_setting(&self) -> bool {
        matches!(self.effect, Effect::RoundTrip(_))
    }
}

impl Ends {
    fn cover(&self, from: SiloId, to: SiloId) -> bool {
        let leads = |from, to| self.from.contains(from) && self.to.contains(to);
        from != to && (leads(from, to) || self.both_ways && leads(to, from))
    }
}
