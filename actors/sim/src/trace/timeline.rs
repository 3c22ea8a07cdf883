//! A trace as one HTML page that needs nothing else.

use std::collections::BTreeSet;

use serde_json::json;

use super::Trace;

const PAGE: &str = include_str!("timeline.html");

impl Trace {
    /// The trace as a self-contained page, with a lane for each silo and a filter by grain.
    /// The first line of `caption` is its title, and the rest stands beneath.
    pub fn to_html(&self, caption: &str) -> String {
        let hosts: BTreeSet<_> = self.entries().filter_map(|entry| entry.host).collect();
        let lanes: Vec<_> = hosts.into_iter().map(|host| self.names.host(host)).collect();
        let events: Vec<_> = self
            .lines()
            .map(|line| {
                let lane = lanes.iter().position(|lane| *lane == line.lane);
                let grain = line.grain.map(ToString::to_string);
                json!([line.at.as_secs_f64(), lane, line.kind, grain, line.text])
            })
            .collect();
        let data = json!({
            "caption": caption, "lanes": lanes, "events": events, "forgotten": self.forgotten,
        });
        // With no `<` in it, no key can end the script element that holds the data.
        PAGE.replacen("TRACE_DATA", &data.to_string().replace('<', "\\u003c"), 1)
    }
}
