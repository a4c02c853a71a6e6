export * from './commands';
export * from './format';
export * from './message';
export * from './states';
