import { plugins as card } from './card';
import { plugins as job } from './job';
import { plugins as sidebar } from './sidebar';

export default [...card, ...job, ...sidebar];
