//! What the user sees: results on standard output, messages and progress on standard error.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    time::{Duration, SystemTime},
};

use indicatif::{
    HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle,
};

use super::{Error, Result};

const REDRAW: Duration = Duration::from_millis(100);
/// Before this much is done, the time left would be a wild guess.
const SHARE_TO_GO_BY: f32 = 0.001;
const SPINNER: &str = "{spinner} {msg} ({elapsed})";

/// Prints one line of results.
pub fn say(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(Error::Output)
}

/// Prints a message, if there is anywhere to print it.
pub fn note(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// "1 key", "2 keys".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text from elsewhere, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escaped).collect()
}

/// A key in quotes, readable where it is text and exact where it is not.
pub fn quoted(key: &[u8]) -> String {
    match str::from_utf8(key) {
        Ok(text) => format!("{text:?}"),
        Err(_) => format!("\"{}\"", key.escape_ascii()),
    }
}

/// The time of day.
#[expect(clippy::disallowed_methods, reason = "commands run outside any silo")]
pub fn now() -> SystemTime {
    SystemTime::now()
}

/// A span of time, as exactly as a person cares to know it.
pub fn roughly(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{} ms", span.as_millis()),
        1..10 => format!("{:.1} s", span.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// What a progress bar counts.
#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Rows,
}

impl Unit {
    fn template(self, has_total: bool) -> &'static str {
        match (self, has_total) {
            (Self::Bytes, false) => "{spinner} {msg} {bytes}, {bytes_per_sec}",
            (Self::Rows, false) => "{spinner} {msg} {human_pos}, {rate}/s",
            (Self::Bytes, true) => "{msg} {bar:24} {bytes} of {total_bytes}, {bytes_per_sec}{left}",
            (Self::Rows, true) => "{msg} {bar:24} {human_pos} of {human_len}, {rate}/s{left}",
        }
    }
}

/// A bar with a rate and the time left. It is drawn only on a terminal, and vanishes when dropped.
pub fn progress(doing: &'static str, unit: Unit, total: Option<u64>) -> ProgressBar {
    let bar = styled(doing, unit.template(total.is_some()));
    total.inspect(|total| bar.set_length(*total));
    bar
}

/// Shows that something of unknown length is going on.
pub fn spinner(doing: &'static str) -> ProgressBar {
    styled(doing, SPINNER)
}

/// Turns a full bar into a spinner, for the work that follows.
pub fn keep_waiting(bar: &ProgressBar, doing: &'static str) {
    bar.set_style(style(SPINNER));
    bar.set_message(doing);
}

/// Moves a bar that began with no total. The estimate is 0 until it is known, and may be passed.
pub fn advance(bar: &ProgressBar, unit: Unit, position: u64, estimate: u64) {
    let was_unknown = bar.length().is_none();
    bar.set_position(position);
    if estimate > 0 {
        bar.set_length(estimate.max(position));
        if was_unknown {
            bar.set_style(style(unit.template(true)));
            // What was done before anyone looked says nothing of the rate.
            bar.reset_eta();
        }
    }
}

fn styled(doing: &'static str, template: &str) -> ProgressBar {
    let bar = ProgressBar::no_length().with_style(style(template));
    let bar = bar.with_message(doing).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(REDRAW);
    bar
}

fn style(template: &str) -> ProgressStyle {
    let rate = |state: &ProgressState, out: &mut dyn fmt::Write| {
        _ = write!(out, "{}", HumanCount(state.per_sec() as u64));
    };
    let left = |state: &ProgressState, out: &mut dyn fmt::Write| {
        if state.fraction() >= SHARE_TO_GO_BY && state.pos() > 0 {
            _ = write!(out, ", {:#} left", HumanDuration(state.eta()));
        }
    };
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    style.with_key("rate", rate).with_key("left", left)
}
