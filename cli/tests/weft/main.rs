//! Runs the shipped `weft` program as its users do.

mod bench;
mod check;
mod collective;
mod doctor;
mod key;
mod kit;
mod loading;
mod monitor;
mod reports;
mod run;
mod support;
