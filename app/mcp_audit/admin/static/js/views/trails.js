// Agent trails.

import { href } from "../address.js";
import { listing } from "../parts/listing.js";
import { table } from "../parts/table.js";

export const trailsView = (view) => listing(view, { noun: "trail", rows: table({ label: "Trails", columns: [], link: (trail) => href(`trails/${trail.id}`) }) });

export const trailView = trailsView;
