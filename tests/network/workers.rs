//! When workers run.

use crate::{Node, WORKERS};
use std::time::Duration;
use weft_testing::footprint::plugin_threads;
use weft_testing::hosts::isolated;

#[test]
fn they_rest_while_the_network_is_the_limit() {
    isolated(|| {
        // Workers that polled for an eighth of this after each job would never sleep.
        let [a, b] = Node::pair(1, &[WORKERS[0], ("WEFT_TCP_SPIN", "100ms")]);
        a.host.shape("rail0", "200mbit");
        let mut traffic = a.traffic_to(&b, &[1 << 20]);
        traffic.run_for(Duration::from_secs(2)).unwrap();
        let cpu_time = || Duration::from_nanos(plugin_threads().iter().sum());
        let (before, time) = (cpu_time(), Duration::from_secs(2));
        traffic.run_for(time).unwrap();
        assert!(cpu_time() - before < time / 4, "{:?}", cpu_time() - before);
    });
}
