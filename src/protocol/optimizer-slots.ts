/** The last parts of the names of an optimiser's state. */
export const slotsOf = { momentum: ['momentum'], adam: ['step', 'mean', 'variance'] } as const;
