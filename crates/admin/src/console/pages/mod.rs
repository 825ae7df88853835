//! The handlers of the console's pages, with one module for each page or group of related pages.

pub(super) mod clients;
pub(super) mod dead_letters;
pub(super) mod destinations;
pub(super) mod links;
pub(super) mod message;
pub(super) mod overview;
pub(super) mod queue;
pub(super) mod quotas;
pub(super) mod replicas;
pub(super) mod schedules;
pub(super) mod send;
pub(super) mod transactions;
