//! Puts entries into words, for the terminal and the timeline alike.

use std::{collections::BTreeMap, fmt, time::Duration};

use grainery_runtime::{
    GrainId,
    observe::{Event, Outcome},
};
use serde::Serialize;

use super::{Entry, Trace, What};
use crate::SiloId;

pub(super) struct Line<'a> {
    pub(super) at: Duration,
    pub(super) lane: String,
    pub(super) kind: Kind,
    pub(super) grain: Option<&'a GrainId>,
    pub(super) text: String,
}

/// What the timeline colours and filters by.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Call,
    Turn,
    Activated,
    Deactivated,
    Write,
    Error,
    Fault,
    Mended,
    Started,
    Ended,
    Cluster,
    Network,
    Note,
}

type OpenCalls<'a> = BTreeMap<(Option<SiloId>, u64), (&'a GrainId, &'static str)>;
type Worded<'a> = (Kind, Option<&'a GrainId>, String);

impl Trace {
    pub(super) fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let mut calls = OpenCalls::new();
        self.entries.iter().map(move |entry| {
            let (kind, grain, text) = self.word(entry, &mut calls);
            let lane = entry.host.map(|host| self.names.host(host)).unwrap_or_default();
            Line { at: entry.at, lane, kind, grain, text }
        })
    }

    fn word<'a>(&self, entry: &'a Entry, calls: &mut OpenCalls<'a>) -> Worded<'a> {
        let (kind, text) = match &entry.what {
            What::Runtime(event) => return word_event(event, entry.host, calls),
            What::Started => (Kind::Started, "started".to_owned()),
            What::Ended(how) => (Kind::Ended, (*how).to_owned()),
            What::Fault(text) => (Kind::Fault, text.clone()),
            What::Mended(text) => (Kind::Mended, text.clone()),
            What::Note(text) => (Kind::Note, text.clone()),
            What::Lost(to) => {
                (Kind::Network, format!("a message to {} is lost", self.names.host(*to)))
            }
            What::Linked { to, sent, reply } => {
                let reply = reply.map_or_else(|error| error.to_string(), |n| format!("{n} B back"));
                (Kind::Network, format!("sent {sent} B to {}: {reply}", self.names.host(*to)))
            }
        };
        (kind, None, text)
    }
}

fn word_event<'a>(event: &'a Event, host: Option<SiloId>, calls: &mut OpenCalls<'a>) -> Worded<'a> {
    let (kind, grain, text) = match event {
        Event::Called { call, caller, grain, method } => {
            calls.insert((host, *call), (grain, method));
            let by = caller.as_ref().map(|caller| format!(" by {caller}")).unwrap_or_default();
            (Kind::Call, grain, format!("{method} called{by}"))
        }
        Event::Returned { call, outcome } => {
            let (kind, how) = match outcome {
                Some(Outcome::Ok) => (Kind::Call, "returned".to_owned()),
                Some(failure) => (Kind::Error, format!("failed: {failure}")),
                None => (Kind::Call, "was dropped by its caller".to_owned()),
            };
            let Some((grain, method)) = calls.remove(&(host, *call)) else {
                return (kind, None, format!("an earlier call {how}"));
            };
            (kind, grain, format!("{method} {how}"))
        }
        Event::TurnStarted { grain, method } => (Kind::Turn, grain, format!("{method} begins")),
        Event::TurnEnded { grain, method } => (Kind::Turn, grain, format!("{method} ends")),
        Event::Activated { grain } => (Kind::Activated, grain, "activated".to_owned()),
        Event::ActivationFailed { grain, fault } => {
            (Kind::Error, grain, format!("failed to activate: {fault}"))
        }
        Event::Deactivated { grain, reason } => {
            (Kind::Deactivated, grain, format!("deactivated ({reason:?})"))
        }
        Event::Wrote { grain, keys, result: Ok(()) } => {
            (Kind::Write, grain, format!("wrote {}", some_of(keys)))
        }
        Event::Wrote { grain, keys, result: Err(error) } => {
            (Kind::Error, grain, format!("failed to write {}: {error}", some_of(keys)))
        }
        Event::Panicked { grain, message } => (Kind::Error, grain, format!("panicked: {message}")),
        Event::ViewChanged { version, active } => {
            let members: Vec<_> = active.iter().map(|node| &*node.address).collect();
            return (Kind::Cluster, None, format!("view {version}: [{}]", members.join(", ")));
        }
        Event::Evicted => return (Kind::Ended, None, "declared dead, and stops".to_owned()),
    };
    (kind, Some(grain), text)
}

fn some_of(keys: &[String]) -> String {
    match keys {
        [first, _, _, ..] => format!("{first} and {} more rows", keys.len() - 1),
        few => few.join(" and "),
    }
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if matches!(self.kind, Kind::Fault | Kind::Ended) { '!' } else { ' ' };
        write!(f, "{:>9.3}s {mark} {:<8} ", self.at.as_secs_f64(), self.lane)?;
        if let Some(grain) = self.grain {
            write!(f, "{grain}: ")?;
        }
        // An error or a note can quote a key, which must not start a line or steer the terminal.
        self.text.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_debug()),
            false => write!(f, "{c}"),
        })
    }
}
