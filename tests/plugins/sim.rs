//! The in-memory fabric, exported as a vendor would export theirs.

weft_export::export_plugin!("sim", weft_sim::Sim);
