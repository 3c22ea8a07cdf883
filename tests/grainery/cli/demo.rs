use std::fs;

use tempfile::TempDir;

use super::support::{grainery, records};

#[test]
fn it_seeds_a_site_through_a_crash_and_counts_distinct_keys() {
    let dir = TempDir::new().unwrap();
    let awkward = concat!(
        "{\"key\": \"città/0000007\", \"value\": \"again\"}\n",
        "{\"key\": \"!writer/0/0\", \"value\": \"a key that a writer would have taken\"}\n",
        "{\"key\": \"gone\", \"value\": 1, \"expires_at\": \"2001-01-01T00:00:00Z\"}\n",
        "{\"key\": \"kept\", \"value\": 1, \"expires_at\": \"2201-01-01T00:00:00.1234+01:00\"}\n",
    );
    let demo = grainery(["demo", "-", "--dir"]).arg(dir.path());
    let story = demo.input(records(3000) + awkward).ok();
    for event in ["Killed silo b", "revived the coordinator", "resumed at row"] {
        assert!(story.contains(event), "{story}");
    }
    assert!(story.lines().last().unwrap().starts_with("Passed: 3003 distinct keys"), "{story}");
    grainery(["demo", "-", "--dir"]).arg(dir.path()).input("").fails(&["is not empty"]);
}

#[test]
fn a_malformed_line_stops_it_before_anything_is_written() {
    let dir = TempDir::new().unwrap();
    let demo = grainery(["demo", "-", "--dir"]).arg(dir.path());
    demo.input(records(2) + "\n{\"key\": \"k\"\n").fails(&["line 4", "cut short"]);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
