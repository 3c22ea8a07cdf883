//! The calls and turns that are under way, and who waits for whom.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use grainery_runtime::{
    Fault, GrainId,
    observe::{Event, Outcome},
};

use super::{Entry, What};
use crate::SiloId;

/// How many waits a report of a stuck test lists.
const LISTED_WAITS: usize = 20;

#[derive(Default)]
pub(crate) struct Activity {
    calls: BTreeMap<(SiloId, u64), Call>,
    turns: BTreeMap<GrainId, Vec<Turn>>,
    /// When a fault last struck.
    disturbed: Option<Duration>,
}

struct Call {
    since: Duration,
    caller: Option<GrainId>,
    grain: GrainId,
    method: &'static str,
}

struct Turn {
    since: Duration,
    host: SiloId,
    method: &'static str,
}

impl Activity {
    /// Takes in an entry. If it is a timeout that a deadlock caused, describes the deadlock.
    pub(super) fn follow(&mut self, entry: &Entry) -> Option<String> {
        let since = entry.at;
        match (&entry.what, entry.host) {
            (What::Fault(_) | What::Mended(_) | What::Lost(_), _) => self.disturbed = Some(since),
            (What::Ended(_) | What::Runtime(Event::Evicted), Some(host)) => {
                self.disturbed = Some(since);
                self.calls.retain(|(caller, _), _| *caller != host);
                self.turns.retain(|_, turns| {
                    turns.retain(|turn| turn.host != host);
                    !turns.is_empty()
                });
            }
            (What::Runtime(event), Some(host)) => return self.follow_runtime(event, host, since),
            _ => {}
        }
        None
    }

    fn follow_runtime(&mut self, event: &Event, host: SiloId, since: Duration) -> Option<String> {
        match event {
            Event::Called { call, caller, grain, method } => {
                let made = Call { since, caller: caller.clone(), grain: grain.clone(), method };
                self.calls.insert((host, *call), made);
            }
            Event::Returned { call, outcome } => {
                let timed_out = matches!(
                    outcome,
                    Some(Outcome::NotRun(Fault::Timeout) | Outcome::MaybeRan(Fault::Timeout))
                );
                let deadlock = timed_out.then(|| self.deadlock_behind(host, *call, since));
                self.calls.remove(&(host, *call));
                return deadlock.flatten();
            }
            Event::TurnStarted { grain, method } => {
                self.turns.entry(grain.clone()).or_default().push(Turn { since, host, method });
            }
            Event::TurnEnded { grain, method } => {
                let turns = self.turns.get_mut(grain)?;
                let ended =
                    turns.iter().position(|turn| (turn.host, turn.method) == (host, method));
                turns.remove(ended?);
                if turns.is_empty() {
                    self.turns.remove(grain);
                }
            }
            _ => {}
        }
        None
    }

    pub(crate) fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Lists the open calls and turns, one to a line.
    pub(crate) fn waits(&self) -> String {
        let turns = self.turns.iter().flat_map(|(grain, turns)| {
            turns.iter().map(move |turn| format!("\n  {grain} is still running {}", turn.method))
        });
        self.calls.values().map(Call::describe).chain(turns).take(LISTED_WAITS).collect()
    }

    /// Looks for a ring of waiting grains behind a call that has just timed out.
    fn deadlock_behind(&self, host: SiloId, call: u64, now: Duration) -> Option<String> {
        let late = self.calls.get(&(host, call))?;
        // A fault may explain the timeout, and a young call may simply be on its way.
        if self.disturbed.is_some_and(|at| at > late.since) {
            return None;
        }
        let old = late.since + (now - late.since) / 2;
        let mut waits = BTreeMap::<&GrainId, Vec<&Call>>::new();
        for ((from, _), call) in &self.calls {
            if let Some(caller) = &call.caller
                && from.cluster == host.cluster
                && call.since <= old
            {
                waits.entry(caller).or_default().push(call);
            }
        }
        let ring = ring_from(&late.grain, &waits)?;
        // Where every call of the ring is being served, the grains are reentrant and only slow.
        let queued = ring.iter().any(|call| !self.is_being_served(call));
        queued.then(|| ring.into_iter().map(Call::describe).collect())
    }

    fn is_being_served(&self, call: &Call) -> bool {
        let mut turns = self.turns.get(&call.grain).into_iter().flatten();
        turns.any(|turn| turn.method == call.method && turn.since >= call.since)
    }
}

/// Searches depth first for calls that lead from a grain back to itself.
fn ring_from<'a>(
    start: &'a GrainId,
    waits: &BTreeMap<&'a GrainId, Vec<&'a Call>>,
) -> Option<Vec<&'a Call>> {
    let mut visited = BTreeSet::from([start]);
    let mut path: Vec<&Call> = Vec::new();
    let mut untried = vec![waits.get(start)?.iter()];
    while let Some(calls) = untried.last_mut() {
        let Some(&call) = calls.next() else {
            untried.pop();
            path.pop();
            continue;
        };
        path.push(call);
        if let Some(first) = path.iter().position(|step| step.caller.as_ref() == Some(&call.grain))
        {
            return Some(path.split_off(first));
        }
        let onward = waits.get(&call.grain).filter(|_| visited.insert(&call.grain));
        untried.push(onward.map_or(&[][..], Vec::as_slice).iter());
    }
    None
}

impl Call {
    fn describe(&self) -> String {
        let caller = self.caller.as_ref().map_or_else(|| "a caller".into(), GrainId::to_string);
        format!("\n  {caller} waits for {} to answer {}", self.grain, self.method)
    }
}
