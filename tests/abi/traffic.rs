//! The same cases for the shipped library and for the in-memory fabric.

use crate::driver::{self, NEWEST, VERSIONS, lines_with, output};
use std::path::PathBuf;
use std::process::Command;

macro_rules! for_each_plugin {
    ($($test:ident),+) => {$(
        mod $test {
            #[test]
            fn shipped() {
                super::$test(&super::Plugin::shipped("0"));
            }

            #[test]
            fn shipped_with_workers() {
                super::$test(&super::Plugin::shipped("2"));
            }

            #[test]
            fn in_memory() {
                super::$test(&super::Plugin::in_memory());
            }
        }
    )+};
}

for_each_plugin!(
    every_version_moves_checked_data,
    surprising_but_legal_calls_succeed,
    an_oversize_send_names_both_sizes_and_writes_nothing_past_the_buffer,
    a_hundred_reloads_leak_no_thread_or_descriptor,
    a_communicator_outlives_the_one_that_loaded_the_plugin,
    the_process_can_exit_during_traffic,
    the_environment_is_never_written_and_read_only_in_the_first_init,
    a_bad_setting_fails_init_aloud_and_is_not_remembered,
    an_unknown_setting_warns
);

struct Plugin {
    path: PathBuf,
    name: &'static str,
    /// Left to itself, TCP's choice would depend on the cores of the test machine.
    workers: Option<&'static str>,
}

impl Plugin {
    fn shipped(workers: &'static str) -> Self {
        Self { path: weft_testing::library(), name: "weft", workers: Some(workers) }
    }

    fn in_memory() -> Self {
        Self { path: weft_testing::example_plugin("sim"), name: "sim", workers: None }
    }

    fn case(&self, version: usize, name: &str) -> Command {
        let mut case = driver::case(&self.path, version, name);
        case.envs(self.workers.map(|workers| ("WEFT_TCP_WORKERS", workers)));
        case
    }

    /// Runs a case in which nothing should go wrong.
    fn quietly(&self, version: usize, case: &str) -> String {
        let log = output(&mut self.case(version, case));
        assert!(!log.contains("WARN"), "v{version}: {log}");
        log
    }
}

fn every_version_moves_checked_data(plugin: &Plugin) {
    let name = plugin.name;
    for version in VERSIONS {
        let log = plugin.quietly(version, "sizes");
        assert!(log.starts_with(&format!("name {name}\n")), "{log}");
        assert_eq!(lines_with(&log, "INFO"), lines_with(&log, &format!("INFO NET/{name}: ")));
    }
}

fn surprising_but_legal_calls_succeed(plugin: &Plugin) {
    // One version for each form of `irecv`.
    for version in [6, 9, NEWEST] {
        plugin.quietly(version, "surprises");
    }
}

fn an_oversize_send_names_both_sizes_and_writes_nothing_past_the_buffer(plugin: &Plugin) {
    let log = output(&mut plugin.case(NEWEST, "oversize"));
    let warnings = lines_with(&log, "WARN");
    assert!(
        warnings.iter().any(|line| line.contains("1048576") && line.contains("65536")),
        "{log}"
    );
}

fn a_hundred_reloads_leak_no_thread_or_descriptor(plugin: &Plugin) {
    // Before v11 nothing tells the plugin that it is about to be unloaded.
    for version in [8, NEWEST] {
        plugin.quietly(version, "reload");
    }
}

fn a_communicator_outlives_the_one_that_loaded_the_plugin(plugin: &Plugin) {
    plugin.quietly(NEWEST, "overlap");
}

fn the_process_can_exit_during_traffic(plugin: &Plugin) {
    for _ in 0..3 {
        plugin.quietly(NEWEST, "exit");
    }
}

fn the_environment_is_never_written_and_read_only_in_the_first_init(plugin: &Plugin) {
    plugin.quietly(NEWEST, "sealed-environment");
}

fn a_bad_setting_fails_init_aloud_and_is_not_remembered(plugin: &Plugin) {
    let name = plugin.name;
    for version in VERSIONS {
        let mut case = plugin.case(version, "failed-init");
        let log = output(case.env("WEFT_TIMEOUT", "soon").env("BAD_SETTING", "WEFT_TIMEOUT"));
        let warnings = lines_with(&log, &format!("WARN NET/{name}: cannot start: "));
        let [warning] = warnings[..] else { panic!("{log}") };
        assert!(warning.contains("WEFT_TIMEOUT=soon is not valid: expected a time"), "{log}");
    }
}

fn an_unknown_setting_warns(plugin: &Plugin) {
    let mut case = plugin.case(NEWEST, "overlap");
    let log = output(case.env("WEFT_TIMOUT", "60").env("WEFT_TIMEOUT", "60"));
    let [warning] = lines_with(&log, "WARN")[..] else { panic!("{log}") };
    assert!(warning.contains("WEFT_TIMOUT") && warning.ends_with("WEFT_TIMEOUT?"), "{log}");
}

#[test]
fn the_advertised_limit_is_carried_and_anything_larger_is_refused() {
    let log = output(&mut Plugin::shipped("2").case(NEWEST, "huge"));
    assert!(log.contains("2147483648 bytes") && log.contains("4294967297 bytes"), "{log}");
}
